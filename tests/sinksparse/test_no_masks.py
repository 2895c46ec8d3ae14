"""`apply` and `load_processors` with blocks that are selected at run time."""

import copy
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch

import sinksparse_plugin as sinksparse
from sinksparse_plugin.attention import report
from tests.sinksparse.pipelines import KINDS, wan
from tests.sinksparse.tiny import Wan, ZImage, calibrated, hook_count
from tests.support import DEVICE, error

SMALL = {"block_size": 8}
families = pytest.mark.parametrize("family", [Wan, ZImage])


@pytest.mark.parametrize("kind", KINDS)
def test_every_pipeline_is_sparse_from_its_first_call_and_nears_dense(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pipe, generate = wan(kind)
    stock, errors = generate(), []
    for density in (0.15, 0.95):
        with sinksparse.apply(pipe, density=density, **SMALL) as run:
            errors.append(error(generate(), stock))
        assert (run.report().dense_calls, run.report().selected_calls) == (0, run.report().sparse_calls)
    assert 0 < errors[1] < errors[0] / 2
    assert (list(tmp_path.iterdir()), hook_count(pipe.transformer)) == ([], 0)


def test_twelve_mixed_requests_are_all_sparse_and_none_depends_on_those_before():
    pipe, generate = wan()
    pipe.transformer.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    requests = [
        {"height": height, "num_inference_steps": steps, "attention_kwargs": {"scale": strength}}
        for height in (48, 64, 96)
        for steps in (2, 4)
        for strength in (0.0, 0.8)
    ]
    with sinksparse.apply(pipe, density=0.15, **SMALL) as run:
        last = [generate(**request) for request in requests][-1]
    assert (run.report().sparse_calls, run.report().dense_calls) == (6 * (2 + 4) * 2 * 3, 0)
    pipe.set_attn_processor(sinksparse.load_processors(pipe, density=0.15, **SMALL))
    assert torch.equal(generate(**requests[-1]), last)


def test_a_modular_pipeline():
    parts, modular = wan()[0].components, diffusers.WanBlocks().init_pipeline()
    modular.update_components(
        **{name: parts[name] for name in ("transformer", "vae", "scheduler", "text_encoder", "tokenizer")}
    )
    with sinksparse.apply(modular, density=0.3, **SMALL) as run:
        modular(prompt="a cat", height=48, width=80, num_frames=9, num_inference_steps=2, output_type="pt")
    assert (run.report().sparse_calls, run.report().dense_calls) == (2 * 2 * 3, 0)


@families
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (SMALL, "sparse would be slower here, and no density was given"),
        ({"density": 0.15}, "there are fewer than 4 blocks"),
        ({"density": 1.0, **SMALL}, "the density is 1"),
    ],
)
def test_what_runs_dense_is_stock_and_the_report_says_why(family, options, reason):
    stock = family.call(model := family.model())
    with sinksparse.apply(model, **options) as run:
        assert torch.equal(family.call(model), stock)
    assert (run.report().dense_reasons, run.report().error) == ({reason: family.sparse_layers}, 0)


def test_with_no_settings_a_large_call_on_a_cpu_is_sparse_at_the_default_density():
    model = Wan.model(layers=1)
    with sinksparse.apply(model) as run:
        Wan.call(model, 52, 53)
    assert (run.report().sparse_calls, run.report().density) == (1, pytest.approx(0.15))


def test_a_caption_stays_exact_and_its_padding_unseen():
    model = ZImage.model().double()
    with sinksparse.apply(model, density=0.3, **SMALL):
        torch.testing.assert_close(ZImage.call(model)[:1], ZImage.call(model, samples=(0,)), rtol=0, atol=1e-5)


@families
def test_the_kernels_are_as_close_to_stock_as_the_pytorch_path(family):
    pytest.importorskip("triton")
    model, errors = family.model(head_dim=64, layers=1).to(DEVICE, torch.half), []
    stock = family.call(model)
    for backend in ("triton", "torch"):
        with sinksparse.apply(model, density=0.6, block_size=64, backend=backend):
            errors.append(error(family.call(model), stock))
    assert errors[0] < 1.3 * errors[1]


@families
def test_compiled_blocks_give_the_eager_result(family):
    torch.compiler.reset()
    with sinksparse.apply(model := family.model(), density=0.9, **SMALL) as run:
        expected = family.call(model)
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
        assert error(family.call(model), expected) < 1e-5
    assert run.report().sparse_calls == 2 * family.sparse_layers


def test_a_pause_holds_for_its_own_thread_and_block():
    stock = Wan.call(model := Wan.model())
    with sinksparse.apply(model, density=0.2, **SMALL) as run, ThreadPoolExecutor() as threads:
        sparse = Wan.call(model)
        with run.paused():
            with run.paused():
                assert torch.equal(threads.submit(Wan.call, model).result(), sparse)
            assert torch.equal(Wan.call(model), stock)
            duplicate = copy.deepcopy(model)
        assert torch.equal(Wan.call(model), sparse)
        assert torch.equal(Wan.call(duplicate), sparse)
    assert (run.report().dense_reasons, torch.equal(sparse, stock)) == ({"the run is paused": 2}, False)


@pytest.mark.parametrize("has_masks", [False, True])
def test_the_reported_error_is_that_of_the_attentions_output(has_masks, monkeypatch):
    monkeypatch.setattr(report, "_ERROR_QUERIES", 1024)
    model, outputs = Wan.model(layers=1), []
    options = {"masks": calibrated(Wan, model)} if has_masks else {"density": 0.2, **SMALL}
    model.blocks[0].attn1.to_out[0].register_forward_pre_hook(lambda module, args: outputs.append(args[0]))
    with sinksparse.apply(model, **options) as run:
        Wan.call(model)
    Wan.call(model)
    assert run.report().error == pytest.approx(error(*outputs), rel=0.05)


def test_a_size_that_default_masks_lack_is_selected_at_their_density():
    masks = calibrated(Wan, model := Wan.model())
    with sinksparse.apply(model, density=masks.density, block_size=16):
        expected = Wan.call(model, 10, 7)
    with sinksparse.apply(model, masks) as run:
        Wan.call(model)
        assert torch.equal(Wan.call(model, 10, 7), expected)
    assert (run.report().sparse_calls, run.report().selected_calls) == (4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "paper"}, "needs masks"),
        ({"cache_dir": "x"}, "cache_dir"),
        ({"block_size": 48}, "power of two"),
        ({"masks": "x", "density": 0.2}, "their own density"),
    ],
)
def test_bad_options_are_named_and_the_model_is_unchanged(options, message):
    with pytest.raises(ValueError, match=message):
        sinksparse.apply(model := Wan.model(), **options)
    assert hook_count(model) == 0
