import copy
import gc
import pickle
import weakref
from contextlib import ExitStack

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Cache, DynamicCache

import openattn_plugin as openattn
from tests.openattn.tiny import cache_of, generate, llama, tokens, with_cache
from tests.support import DEVICE, ON_GPU, error


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_budget_of_one_is_stock_attention(attention):
    model, prompt = llama(), tokens(300)
    model.set_attn_implementation(attention)
    stock = generate(model, prompt)
    with openattn.apply(model, budget=1.0) as run:
        torch.testing.assert_close(generate(model, prompt), stock)
    assert run.report().dense_reasons == {"prefill": 2, "the budget is 1": 10}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_heads": 1},
        {"kv_heads": 4},
        {"model_type": "qwen2"},
        {"model_type": "qwen3"},
        {"model_type": "mistral", "sliding_window": None},
    ],
)
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_generate_is_sparse_and_nears_dense_as_the_budget_grows(options, preset):
    model, prompt = llama(**options), tokens(1500)
    stock, errors = generate(model, prompt, 2), []
    for budget in (0.05, 0.9):
        with openattn.apply(model, budget=budget, preset=preset) as run:
            errors.append(error(generate(model, prompt, 2), stock))
        report = run.report()
        assert (report.sparse_calls, report.dense_calls, report.backend) == (2, 2, "torch")
        assert budget - 0.004 < report.rows_read <= budget + 1e-6
        assert report.rows_read < report.bytes_read < report.bytes_read_in_16_bits
    assert 0 < errors[1] < min(errors[0] / 3, 0.1)


def test_remove_restores_the_model_and_another_with_its_config_is_never_touched():
    model, prompt = llama(), tokens(300)
    other = AutoModelForCausalLM.from_config(model.config).eval()
    other.config = model.config
    stock, others, attributes = generate(model, prompt), generate(other, prompt), set(vars(model))
    outer, inner = openattn.apply(model, budget=0.1), openattn.apply(model, budget=0.2)
    outer.remove()
    assert not torch.equal(generate(model, prompt), stock)
    assert torch.equal(generate(other, prompt), others)
    with pytest.raises(KeyError), inner:
        raise KeyError
    inner.remove()
    assert (outer.report().sparse_calls, inner.report().sparse_calls) == (0, 10)
    assert torch.equal(generate(model, prompt), stock)
    assert set(vars(model)) == attributes
    assert not model.model._forward_pre_hooks
    assert all(layer.self_attn.config is model.config for layer in model.model.layers)


def test_a_patched_model_that_is_dropped_is_freed():
    model = llama()
    openattn.apply(model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_forward_loop_gets_our_cache_and_its_storage_is_not_copied_for_each_token():
    model, text = llama(), tokens(900)
    with openattn.apply(model, budget=0.1) as run:
        with torch.inference_mode():
            cache = cache_of(model, model(text[:, :200], use_cache=True))
        addresses = set()
        for n in range(200, 210):
            model(text[:, n, None], **with_cache(model, cache))
            addresses.add(cache.layers[0].keys.data_ptr())
    assert isinstance(cache, openattn.OpenAttentionCache)
    assert isinstance(cache, Cache)
    assert torch.equal(cache.token_ids, text[:, :210])
    assert (len(addresses), run.report().sparse_calls) == (1, 20)


class Synchronisations(TorchDispatchMode):
    """Operators whose result the host has to wait for."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.split(".")[0] in {
            "_local_scalar_dense",
            "nonzero",
            "equal",
            "is_nonzero",
            "masked_select",
        }:
            self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("backend", ["torch", "triton"] if ON_GPU else ["torch"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_decode_step_of_generate_never_waits_for_the_device(backend, preset, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # On a CPU waiting is free, and the search makes use of that.
    model, prompts = llama(head_dim=64, layers=1).to(DEVICE, torch.half), tokens(400, 2).to(DEVICE)
    mask, synchronisations, watching = (
        (torch.arange(400) >= torch.tensor([[0], [9]])).to(DEVICE),
        Synchronisations(),
        ExitStack(),
    )

    def watch(decoder, args, keywords):
        if keywords["attention_mask"].shape[1] > 401:  # The first decode step builds the index.
            watching.enter_context(synchronisations)
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("error")
                watching.callback(torch.cuda.set_sync_debug_mode, "default")

    model.model.register_forward_pre_hook(watch, with_kwargs=True)
    model.model.register_forward_hook(lambda *_: watching.close(), always_call=True)
    with openattn.apply(model, budget=0.1, preset=preset, backend=backend, compile=False) as run:
        generate(model, prompts, 141, attention_mask=mask.long())  # Long enough for the index to need room.
    assert (synchronisations.seen, run.report().sparse_calls) == ([], 140)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_generate_runs_through_the_kernels(preset):
    pytest.importorskip("triton")
    model, prompt = llama(head_dim=64, layers=1), tokens(700).to(DEVICE)
    model.to(DEVICE, torch.half)
    dense, logits = generate(model, prompt, 2), {}
    for backend in ("torch", "auto" if ON_GPU else "triton"):
        with openattn.apply(model, budget=0.1, preset=preset, backend=backend, lloyd_rounds=0) as run:
            output = generate(model, prompt, 2)
        logits[run.report().backend] = output
    assert error(logits["triton"], logits["torch"]) < 0.1 * error(logits["torch"], dense)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_each_row_of_a_left_padded_batch_is_as_if_alone(preset):
    model, prompts = llama().double(), tokens(500, 3)
    mask = torch.arange(500) >= torch.tensor([[0], [211], [499]])
    with openattn.apply(model, budget=0.1, preset=preset):
        batch = generate(model, prompts * mask, attention_mask=mask.long())
        alone = torch.cat([generate(model, prompt[own][None]) for prompt, own in zip(prompts, mask, strict=True)])
    torch.testing.assert_close(batch, alone, rtol=0, atol=1e-4)


def test_a_prompt_of_one_token_is_dense_until_the_answer_is_long():
    model = llama(layers=1)
    stock = generate(model, torch.tensor([[5]]), 60)
    with openattn.apply(model, budget=0.25) as run:
        logits = generate(model, torch.tensor([[5]]), 150)
    torch.testing.assert_close(logits[:, :60], stock)
    assert run.report().dense_reasons == {"prefill": 1, "the context is too short for the budget": 62}
    assert run.report().rows_read <= 0.25


def test_beams_score_as_their_own_sequences_do_alone():
    model, prompt = llama().double(), tokens(300)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 30, "length_penalty": 0.0}
    with openattn.apply(model, budget=0.1):
        beams = model.generate(prompt, **options, output_scores=True, return_dict_in_generate=True)
        for sequence, score in zip(beams.sequences, beams.sequences_scores, strict=True):
            output = model(prompt)
            logits = [output.logits[0, -1]]
            for token in sequence[300:-1]:
                logits.append(model(token[None, None], **with_cache(model, cache_of(model, output))).logits[0, -1])
            own = torch.stack(logits).log_softmax(-1).gather(1, sequence[300:, None]).sum()
            assert own.item() == pytest.approx(score.item(), abs=1e-4)


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 128}])
def test_assisted_decoding_and_chunked_prefill(options):
    model, prompt = llama(), tokens(300)
    stock = model.generate(prompt, max_new_tokens=12)
    with openattn.apply(model, budget=1.0):
        assert torch.equal(model.generate(prompt, max_new_tokens=12, **options), stock)
    with openattn.apply(model, budget=0.1) as run:
        assert model.generate(prompt, max_new_tokens=40, **options).shape == (1, 340)
    assert run.report().sparse_calls > 0


def test_a_copy_and_a_cropped_cache_go_on_as_the_original_did():
    model, text = llama(), tokens(340)

    def decode(cache, start):
        return torch.cat([model(text[:, n, None], **with_cache(model, cache)).logits for n in range(start, 340)], 1)

    with openattn.apply(model, budget=0.1):
        cache = cache_of(model, model(text[:, :300]))
        duplicate = copy.deepcopy(cache)
        expected = decode(cache, 300)
        assert torch.equal(decode(duplicate, 300), expected)
        cache.crop(-25)
        torch.testing.assert_close(decode(cache, 315), expected[:, 15:], rtol=0, atol=1e-4)


@pytest.mark.parametrize("crop", [-30, 310])  # The length to keep is how transformers 5.17 asks.
def test_rows_that_replace_cropped_ones_are_the_ones_in_the_index(crop):
    model, text, others, results = llama().double(), tokens(340), tokens(41), []
    with openattn.apply(model, budget=0.1):
        for length in (340, 310):
            own = with_cache(model, cache := openattn.index(model, text[:, :300]))
            for token in text[:, 300:length].split(1, dim=1):
                model(token, **own)
            if length == 340:
                cache.crop(crop)
            model(others[:, :40], **own)
            results.append(model(others[:, 40:], **own).logits)
    torch.testing.assert_close(*results)


def test_a_call_that_was_interrupted_between_layers_leaves_no_rows():
    model, text = llama(), tokens(301)
    with openattn.apply(model, budget=0.1):
        cache = cache_of(model, model(text[:, :300]))
        expected = model(text[:, 300:], **with_cache(model, copy.deepcopy(cache))).logits
        with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(text[:, :1], **with_cache(model, cache))
        assert torch.equal(model(text[:, 300:], **with_cache(model, cache)).logits, expected)


def test_a_peft_model_is_patched_through_its_wrapper():
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    with openattn.apply(model, budget=0.1) as run:
        model.generate(input_ids=tokens(300), max_new_tokens=3)
    assert run.report().sparse_calls == 4


@pytest.mark.parametrize(
    ("budget", "options", "reason"),
    [
        (None, {}, "sparse would be slower here, and no budget was given"),
        (0.1, {"use_cache": False}, "no cache is used"),
        (0.1, {"cache_implementation": "static"}, "the cache is a StaticCache"),
        (0.1, {"cache": DynamicCache()}, "the cache is a DynamicCache"),
    ],
)
def test_the_report_says_why_calls_were_dense(budget, options, reason):
    model, prompt = llama(), tokens(300)
    stock = generate(model, prompt)
    with openattn.apply(model, budget=budget) as run:
        torch.testing.assert_close(generate(model, prompt, **options), stock, rtol=0, atol=1e-4)
    assert run.report().sparse_calls == 0
    assert run.report().dense_reasons[reason] >= 10


def test_attention_weights_that_the_config_asks_for_are_given():
    model, text = llama(), tokens(301)
    model.set_attn_implementation("eager")
    model.config.output_attentions = True
    with openattn.apply(model, budget=0.1):
        output = model(text[:, 300:], **with_cache(model, cache_of(model, model(text[:, :300]))))
    assert [weights.shape[-1] for weights in output.attentions] == [301, 301]


def test_prefill_has_stock_gradients_and_a_sparse_step_refuses_them():
    model, text = llama().requires_grad_(), tokens(301)
    weight = model.model.layers[0].self_attn.k_proj.weight
    expected = torch.autograd.grad(model(text, labels=text).loss, weight)
    with openattn.apply(model, budget=0.1):
        output = model(text, labels=text)
        torch.testing.assert_close(torch.autograd.grad(output.loss, weight), expected)
        logits = model(text[:, :1], **with_cache(model, cache_of(model, output))).logits
    with pytest.raises(ValueError, match="no gradient"):
        logits.sum().backward()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (llama, {"budget": 0}, "budget must be"),
        (llama, {"budget": 1.5}, "budget must be"),
        (llama, {"preset": "best"}, "preset must be"),
        (llama, {"top_row": 3}, "unknown key 'top_row'"),
        (llama, {"geometry": "nowhere.safetensors"}, "no file"),
        (lambda: llama("gemma2"), {}, "gemma2 model is not supported, since it has a cap"),
        (lambda: torch.nn.Linear(1, 1), {}, "not a transformers model"),
    ],
)
def test_bad_input_is_named_and_the_model_is_unchanged(make, options, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        openattn.apply(model, **options)
    assert "generate" not in vars(model)


@pytest.mark.parametrize("duplicated", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_patched_model_is_stock_and_has_its_own_weights(duplicated):
    model, prompt = llama(), tokens(300)
    stock = generate(model, prompt)
    with openattn.apply(model, budget=0.1) as run:
        duplicate = duplicated(model)
        model.lm_head.weight.zero_()
        assert torch.equal(generate(duplicate, prompt), stock)
    with openattn.apply(duplicate, budget=0.1) as own:
        generate(duplicate, prompt)
    assert (run.report().sparse_calls, own.report().sparse_calls) == (0, 10)


def test_gradients_flow_through_dense_calls_that_share_a_cache():
    model, text = llama().requires_grad_(), tokens(40)

    def gradient():
        first = model(text[:, :39])
        loss = first.logits.sum() + model(text[:, 39:], **with_cache(model, cache_of(model, first))).logits.sum()
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)[0]

    with openattn.apply(model, budget=1.0):
        found = gradient()
    assert error(found, gradient()) < 1e-5
