"""The general processor: any family, any back end, and a user's own processors and hooks."""

import copy
import pickle
from functools import partial

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, dispatch_attention_fn
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

import sinksparse_plugin as sinksparse
from sinksparse_plugin.attention.padding import padding_of
from sinksparse_plugin.integrations.diffusers.processor_access import get_processors
from tests.sinksparse.families import FAMILIES, built, flux, hunyuan_video_1_5, ltx_2, mochi, skyreels
from tests.sinksparse.other_pipelines import flux_pipeline
from tests.sinksparse.tiny import Wan, ZImage, calibrated, hook_count
from tests.support import DEVICE, error

SPARSE, ALL_KEPT = ({"density": density, "block_size": 8} for density in (0.2, 1 - 1e-9))
SIDE_INPUT = "the layer's queries or keys are those of the text or the audio alone"
routes = pytest.mark.parametrize("has_masks", [False, True])


def all_kept(family, model, has_masks):
    return sinksparse.apply(model, **{"masks": calibrated(family, model, 1.0)} if has_masks else ALL_KEPT)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_stock_at_density_1_sparse_below_it_and_restored(family):
    model, call = built(family)
    stock, processors, errors = call(), get_processors(model), []
    with sinksparse.apply(model, density=1.0):
        assert torch.equal(call(), stock)
    for options in (ALL_KEPT, SPARSE):
        with sinksparse.apply(model, **options) as run:
            errors.append(error(call(), stock))
        assert run.report().sparse_calls == 2
        assert run.report().dense_reasons.keys() <= {"there are fewer than 4 blocks"}
    assert errors[0] < 2e-6 < 10 * errors[0] + 2e-6 < errors[1] < 0.3
    assert torch.equal(call(), stock)
    assert (get_processors(model), hook_count(model)) == (processors, 0)


@pytest.mark.parametrize("family", [x for x in FAMILIES if x is not mochi])  # Its own processor has a graph break.
def test_a_familys_blocks_compile_with_no_graph_break(family):
    torch.compiler.reset()
    model, call = built(family)
    model._repeated_blocks = model._repeated_blocks or [x for x in model._no_split_modules if x.endswith("Block")]
    stock = call()
    model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with sinksparse.apply(model, **ALL_KEPT) as run:
        assert error(call(), stock) < 1e-5
    assert run.report().sparse_calls == 2


@pytest.mark.parametrize("compiles", [False, True])
def test_with_no_settings_a_small_call_is_stock_and_counted(compiles):
    torch.compiler.reset()
    model, call = built(flux)
    if compiles:
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    stock = call()
    with sinksparse.apply(model) as run:
        assert all(torch.equal(call(), stock) for _ in range(2))
    assert run.report().dense_reasons == {"sparse would be slower here, and no density was given": 4}


@pytest.mark.parametrize("compiles", [False, True])
def test_a_mask_that_is_causal_by_frame_runs_dense(compiles):
    torch.compiler.reset()
    model, call = built(skyreels, num_frame_per_block=2)
    stock = call()
    if compiles:
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with sinksparse.apply(model, **SPARSE) as run:
        assert error(call(), stock) < 1e-6
    assert run.report().dense_reasons == {"the attention mask does more than hide padding": 2}


def test_unmarked_cross_attention_to_a_long_text_stays_dense():
    model, inputs, keywords = ltx_2()
    with sinksparse.apply(model, **SPARSE) as run, torch.no_grad():
        model(*inputs[:2], *torch.randn(2, 2, 200, 8), inputs[4], **keywords | {"encoder_attention_mask": None})
    assert (run.report().sparse_calls, run.report().dense_reasons[SIDE_INPUT]) == (2, 2)


def test_a_text_refiner_stays_dense_at_any_density():
    model, call = built(hunyuan_video_1_5, text_len=50)
    with sinksparse.apply(model, **SPARSE) as run:
        call()
    assert run.report().sparse_calls == 2
    assert run.report().dense_reasons == {SIDE_INPUT: 1}


class Direct:
    """A user's processor that calls PyTorch itself, with these keywords."""

    def __init__(self, kv_heads=2, **keywords):
        self.kv_heads, self.keywords, self.calls = kv_heads, keywords, 0

    def __call__(self, attn, states, *others):
        self.calls += 1
        q, k, v = (to(states).unflatten(2, (2, -1)).transpose(1, 2) for to in (attn.to_q, attn.to_k, attn.to_v))
        out = F.scaled_dot_product_attention(q, k[:, : self.kv_heads], v[:, : self.kv_heads], **self.keywords)
        return out.transpose(1, 2).flatten(2)


def with_processor(processor):
    model = Wan.model()
    for block in model.blocks:
        block.attn1.set_processor(processor)
    return model


def seeded_call(model):
    torch.manual_seed(0)
    return Wan.call(model)


@routes
@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"scale": 0.7}, None),
        ({"kv_heads": 1, "enable_gqa": True}, None),
        ({"attn_mask": torch.arange(210)[None] % 5 > 0}, None),
        ({"attn_mask": (torch.arange(210)[None] < 9) * -1e4}, None),
        ({"attn_mask": torch.linspace(0, 2, 210)[None]}, "the attention mask does more than hide padding"),
        ({"is_causal": True}, "the attention is causal"),
        ({"dropout_p": 0.5}, "the attention has dropout"),
    ],
)
def test_what_a_processor_asks_of_the_attention_is_honoured_or_runs_dense(keywords, reason, has_masks):
    masks, model = calibrated(Wan, Wan.model(), 0.999), with_processor(processor := Direct(**keywords))
    stock, options = seeded_call(model), {"masks": masks, "allow_other_weights": True} if has_masks else ALL_KEPT
    with sinksparse.apply(model, **options) as run:
        assert error(seeded_call(model), stock) < (1e-3 if has_masks else 1e-6)
    assert (run.report().sparse_calls, run.report().dense_reasons) == ((0, {reason: 2}) if reason else (2, {}))
    assert processor.calls == 4


def test_a_mask_is_honoured_whatever_masks_came_before():
    model, lower = with_processor(processor := Direct()), torch.ones(210, 210).tril()
    masks, expected = [lower.bool() | True, lower.bool(), lower.log(), None, lower.bool(), lower[:100].bool()[-1:]], []
    for mask in masks:
        processor.keywords["attn_mask"] = mask
        expected.append(Wan.call(model))
    with sinksparse.apply(model, **ALL_KEPT):
        for mask, stock in zip(masks, expected, strict=True):
            processor.keywords["attn_mask"] = mask
            assert error(Wan.call(model), stock) < 1e-6


class Boosted(WanAttnProcessor):
    def __call__(self, *args, **kwargs):
        return 1.5 * super().__call__(*args, **kwargs)


def boosted(*args):
    return 1.5 * WanAttnProcessor()(*args)


@routes
@pytest.mark.parametrize("processor", [Boosted(), boosted])
def test_a_users_processor_keeps_its_effect(processor, has_masks):
    stock = Wan.call(model := with_processor(processor))
    with all_kept(Wan, model, has_masks) as run:
        assert error(Wan.call(model), stock) < 1e-6
        assert error(Wan.call(pickle.loads(pickle.dumps(model))), stock) < 1e-6
    assert (run.report().sparse_calls, model.blocks[0].attn1.processor) == (2, processor)


def test_a_patch_of_the_stock_class_keeps_its_effect_before_or_after_apply(monkeypatch):
    model, original = Wan.model(), WanAttnProcessor.__call__
    with sinksparse.apply(model, **ALL_KEPT):
        monkeypatch.setattr(WanAttnProcessor, "__call__", lambda *args: 1.5 * original(*args))
        found = [Wan.call(model)]
    with sinksparse.apply(model, **ALL_KEPT):
        found.append(Wan.call(model))
    assert max(error(x, Wan.call(model)) for x in found) < 1e-6


def test_a_processor_with_its_own_attention_is_counted_as_dense():
    with sinksparse.apply(model := with_processor(lambda attn, states, *others: states), **SPARSE) as run:
        Wan.call(model)
    assert run.report().dense_reasons == {"the layer's processor doesn't call scaled_dot_product_attention": 2}


def test_calibration_sees_a_users_processor_as_it_sees_the_stock_one():
    class Same(WanAttnProcessor): ...

    expected = calibrated(Wan, model := Wan.model())
    model.set_attn_processor(Same())
    assert torch.equal(calibrated(Wan, model).bits[0], expected.bits[0])


def test_an_ip_adapter_keeps_its_weights_its_scale_and_its_keywords():
    model, call = built(flux)
    model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(32, 8).requires_grad_(False))
    call, names = (
        partial(call, joint_attention_kwargs={"ip_hidden_states": [torch.randn(2, 4, 8)]}),
        list(model.state_dict()),
    )
    plain = call()
    with sinksparse.apply(model, **ALL_KEPT) as run:
        processor = model.transformer_blocks[0].attn.processor
        assert isinstance(processor, FluxIPAdapterAttnProcessor)
        processor.scale = [3.0]
        found = call()
        assert list(model.state_dict()) == list(copy.deepcopy(model).state_dict()) == names
    assert error(found, call()) < 1e-6 < error(found, plain) / 100
    assert run.report().sparse_calls == 2


@pytest.fixture
def own_backend(monkeypatch):
    """The name of a back end that is none of PyTorch's, and the numbers of keys that it is called with."""
    lengths, name = [], AttentionBackendName._NATIVE_MATH

    def own_kernel(query, key, value, window=None, **others):
        lengths.append(key.shape[1])
        weights = (torch.einsum("bqhd,bkhd->bhqk", query, key[:, :window]) / 4).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, value[:, :window])

    monkeypatch.setitem(_AttentionBackendRegistry._backends, name, own_kernel)
    monkeypatch.setitem(_AttentionBackendRegistry._supported_arg_names, name, {"query", "key", "value", "window"})
    return name, lengths


@pytest.mark.parametrize("how", ["global", "model", "compiled"])
def test_what_is_not_taken_over_runs_on_the_users_back_end(own_backend, how):
    torch.compiler.reset()
    (name, lengths), (model, call) = own_backend, built(flux)
    model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(32, 8).requires_grad_(False))
    call = partial(call, joint_attention_kwargs={"ip_hidden_states": [torch.randn(2, 4, 8)]})
    stock = call()
    if how == "compiled":
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with sinksparse.apply(model, **ALL_KEPT) as run, diffusers.attention_backend(name if how == "global" else "native"):
        if how != "global":
            model.set_attention_backend(name.value)
        assert error(call(), stock) < 1e-6
        with run.paused():
            call()
    assert (lengths, run.report().sparse_calls) == ([4, 139, 4, 139], 2)
    assert type(model.single_transformer_blocks[0].attn.processor) is FluxAttnProcessor


def test_an_option_that_only_the_users_back_end_has_is_kept(own_backend):
    def windowed(attn, states, *others):
        q, k, v = (to(states).unflatten(2, (2, -1)) for to in (attn.to_q, attn.to_k, attn.to_v))
        return dispatch_attention_fn(q, k, v, attention_kwargs={"window": 9}, backend=own_backend[0]).flatten(2)

    stock = Wan.call(model := with_processor(windowed))
    with sinksparse.apply(model, **SPARSE) as run:
        assert torch.equal(Wan.call(model), stock)
    assert (run.report().sparse_calls, run.report().dense_calls) == (0, 2)


@pytest.mark.parametrize("change", ["made anew", "wrapped", "put aside"])
def test_processors_that_were_changed_meanwhile_are_stock_after_the_run(change):
    model, call = built(flux)
    stock = call()
    with sinksparse.apply(model, **SPARSE):
        ours = model.attn_processors
        if change == "wrapped":
            model.set_attn_processor({key: partial(processor) for key, processor in ours.items()})
        else:  # As loading an IP-Adapter and fusing the projections do.
            model.set_attn_processor({key: processor.__class__() for key, processor in ours.items()})
    if change == "put aside":
        model.set_attn_processor(ours)
    assert torch.equal(call(), stock)
    assert hook_count(model) == 0


@routes
@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("skips_scores", [False, True])
def test_a_hook_that_skips_a_layer_or_its_scores_keeps_its_effect(skips_scores, is_before, has_masks):
    model = ZImage.model()
    skip = partial(apply_layer_skip, model, LayerSkipConfig([1], "layers", not skips_scores, skips_scores, False))
    plain, options = ZImage.call(model), {"masks": calibrated(ZImage, model, 1.0)} if has_masks else ALL_KEPT
    if is_before:
        skip()
    with sinksparse.apply(model, **options) as run:
        if not is_before:
            skip()
        found = ZImage.call(model)
    assert error(found, ZImage.call(model)) < 1e-5 < error(found, plain) / 100
    assert (run.report().sparse_calls, run.report().dense_calls) == (2, skips_scores)


class PassesOn(diffusers.WanTransformer3DModel):
    def forward(self, *args, strength=1.0, **kwargs):
        return super().forward(*args, **kwargs)


class Renames(diffusers.WanTransformer3DModel):
    def forward(self, latents, time, text, **kwargs):
        return super().forward(latents, time, text, **kwargs)


@pytest.mark.parametrize("change", [PassesOn, Renames, "replaced"])
def test_a_forward_with_other_keywords_is_sparse(change):
    masks = calibrated(Wan, model := Wan.model(), 0.999)
    if change == "replaced":
        model.forward = partial(lambda stock, *args, strength, **kwargs: stock(*args, **kwargs), model.forward)
    else:
        model.__class__ = change
    inputs = torch.randn(1, 4, 3, 14, 20), torch.tensor([600.0]), torch.randn(1, 5, 8)
    call = partial(model, *inputs, **{} if change is Renames else {"strength": 2.0})
    with sinksparse.apply(model, masks) as run:
        found = call().sample
    assert error(found, call().sample) < 1e-3
    assert (run.report().sparse_calls, run.report().selected_calls) == (2, 2 * (change is Renames))


def test_steps_and_layers_can_be_dense_with_no_adapter():
    pipe, counts = flux_pipeline(), []

    def count(pipe, step, timestep, tensors):
        counts.append(run.report().sparse_calls)
        return tensors

    with sinksparse.apply(pipe, **SPARSE, dense_first_steps=1, dense_last_steps=1, dense_layers=[0]) as run:
        for _ in range(2):
            pipe("a cat", height=24, width=24, num_inference_steps=4, max_sequence_length=9, callback_on_step_end=count)
    assert counts == [0, 1, 2, 2, 2, 3, 4, 4]


def test_calibration_of_another_family_is_refused_with_advice():
    with pytest.raises(ValueError, match=r"FluxTransformer2DModel is not supported by calibration.*Use no masks"):
        sinksparse.Calibration(built(flux)[0])
    with pytest.raises(ValueError, match="Linear is not supported: it has no attention processors"):
        sinksparse.apply(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_mask_of_pairs_is_padding_only_if_every_pair_agrees(backend, is_transposed, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("sinksparse_plugin.attention.padding.can_compile", lambda device: backend == "triton")
    valid_mask = torch.arange(270, device=DEVICE) % torch.tensor([[7], [90]], device=DEVICE) > 0
    for query_mask in (valid_mask, valid_mask | True):
        pairs = (query_mask[:, :, None] & valid_mask[:, None])[:, None]
        pairs = pairs.mT.contiguous().mT if is_transposed else pairs
        padding = padding_of(pairs, 2, 270)
        assert all(map(torch.equal, padding[:2], (valid_mask, query_mask)))
        assert padding.is_whole_mask()
        pairs[1, 0, 269, 268] = False
        assert not padding_of(pairs, 2, 270).is_whole_mask()
