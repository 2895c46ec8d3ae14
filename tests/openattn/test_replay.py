"""generate() with compiled steps. Without a GPU the kernels are interpreted, and a replay calls the captured work."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import peft
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import openattn_plugin as openattn
from openattn_plugin.attention import break_even
from openattn_plugin.cluster_index import layout
from openattn_plugin.integrations.transformers import compiled, generation
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.kv_cache import storage
from tests.openattn.families import inputs_of, model_of
from tests.openattn.tiny import forced, generate, llama, tokens
from tests.support import DEVICE, ON_GPU, error, needs_gpu

pytest.importorskip("triton")
BEFORE_A_CAPTURE = "the step before a capture"


@pytest.fixture(autouse=True)
def _graphs_anywhere(monkeypatch):
    if not ON_GPU:
        recorder = SimpleNamespace(warm_up=lambda work: work(), capture=lambda work: work)
        monkeypatch.setattr(generation, "unsupported_device_reason", lambda adapter: None)
        monkeypatch.setattr(generation, "borrowed_recorder", lambda device: nullcontext(recorder))
        traced = torch.compile(compiled._layer_step, backend="aot_eager")
        monkeypatch.setattr(compiled, "_compiled_layer_step", lambda: traced)
    torch.compiler.reset()


def small(**options):
    return llama(**{"head_dim": 64, "kv_heads": 1, "initializer_range": 0.1, **options}).to(DEVICE, torch.half)


def answer(model, prompt, new_tokens, budget, apply=None, **options):
    """The logits and the report."""
    with openattn.apply(model, budget, **{"backend": "triton", "lloyd_rounds": 0, **(apply or {})}) as run:
        logits = generate(model, prompt.to(DEVICE), new_tokens, logits_processor=[forced], **options)
    return logits, run.report()


@pytest.mark.parametrize(("budget", "preset"), [(1.0, "default"), (0.2, "default"), (0.2, "paper")])
def test_replayed_and_eager_steps_give_the_same_logits(budget, preset):
    model, prompts = small(), tokens(200, 2)
    mask = {"attention_mask": (torch.arange(200) >= torch.tensor([[0], [70]])).long().to(DEVICE)}
    found, report = answer(model, prompts, 5, budget, {"preset": preset}, **mask)
    expected, eager = answer(model, prompts, 5, budget, {"preset": preset, "compile": False}, **mask)
    assert error(found, expected) < 0.01
    assert (report.replayed_steps, report.eager_reasons) == (3, {BEFORE_A_CAPTURE: 1})
    assert (eager.replayed_steps, eager.eager_reasons) == (0, {"it was asked for": 4})
    assert (report.sparse_calls, report.dense_reasons) == (eager.sparse_calls, eager.dense_reasons)
    assert report.rows_read == pytest.approx(eager.rows_read, rel=0.02)


@pytest.mark.parametrize(
    ("name", "head_dim", "budget"),
    [("gemma3_text", 256, 0.3), ("granite", 64, 1.0), ("smollm3", 64, 1.0), ("llava", 64, 1.0), ("qwen3_vl", 64, 1.0)],
)
def test_other_families_are_replayed(name, head_dim, budget):
    model, (token_ids, inputs) = model_of(name, head_dim).to(DEVICE, torch.half), inputs_of(name)
    inputs = {key: x.to(DEVICE, torch.half if x.is_floating_point() else x.dtype) for key, x in inputs.items()}
    found, report = answer(model, token_ids, 3, budget, **inputs)
    expected, eager = answer(model, token_ids, 3, budget, {"compile": False, "backend": "torch"}, **inputs)
    assert error(found, expected) < 0.02
    assert (report.replayed_steps, report.sparse_calls) == (1, eager.sparse_calls)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma3_text", "glm4", "qwen3_vl"])
def test_a_decoders_own_forward_neither_waits_for_the_device_nor_copies_from_the_host(name, monkeypatch):
    """Either would break a capture."""
    adapter, seen = Adapter(model_of(name)), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(compiled, "_compiled_layer_step", lambda: compiled._layer_step)
    inputs = {"input_ids": tokens(1, 2), "position_ids": torch.full((2, 1), 9)}
    with openattn.apply(adapter.model), Watch():
        hidden = compiled.decoder_step(adapter, inputs, [lambda q, new_token, scale: q.clone()] * 2)
    assert hidden.shape == (2, 1, 64)
    assert seen.count("lift_fresh") == seen.count("attend_new_token") == 2  # The only host tensors are the tickets.
    assert not set(seen) & {"_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select"}


def test_growth_going_sparse_and_a_new_fit_each_cost_a_capture_and_no_compilation(monkeypatch):
    monkeypatch.setattr(storage, "capacity_for", lambda rows: rows // 48 * 48 + 48)
    model, prompt = small(layers=1), tokens(28)
    counters.clear()
    found, report = answer(model, prompt, 26, 0.5)  # Sparse from 32 rows, fitted again at 48, and grown at 49.
    assert report.eager_reasons == {BEFORE_A_CAPTURE: 4}
    assert error(found, answer(model, prompt, 26, 0.5, {"compile": False})[0]) < 0.01
    answer(small(layers=3), tokens(77), 3, 1.0)
    assert counters["stats"]["unique_graphs"] == 1


def test_a_cache_goes_on_eagerly_from_where_replays_left_it():
    model, prompt, results = small(layers=1), tokens(200), []
    for compiles in (True, False):
        cache = openattn.OpenAttentionCache()
        answer(model, prompt, 4, 0.2, {"compile": compiles}, cache=cache)
        with openattn.apply(model, 0.2, backend="triton", lloyd_rounds=0) as run:
            for crop in (0, -1):
                own = copy.deepcopy(cache)
                own.crop(crop)
                results.append(model.model(prompt[:, :1].to(DEVICE), None, None, own).last_hidden_state)
        assert run.report().eager_reasons == {"the step is not one of generate()'s": 2}
    assert error(torch.cat(results[:2]), torch.cat(results[2:])) < 0.01


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_each_answer_has_the_adapters_of_its_time(model_type):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    model, prompt = peft.get_peft_model(small(model_type=model_type, layers=1), config).eval(), tokens(40)
    for adapters in (nullcontext, model.disable_adapter):
        with adapters():
            found, report = answer(model, prompt, 4, 1.0)
            assert error(found, answer(model, prompt, 4, 1.0, {"compile": False})[0]) < 0.01
        assert report.replayed_steps == 2


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({}, {"disable_compile": True}, "it was asked for"),
        ({}, {"num_beams": 2}, "beam search moves the cache at each step"),
        ({}, {"output_hidden_states": True}, "each layer's output is asked for"),
        ({"head_dim": 16}, {}, "the kernels can't run, since"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "the rotary position changes"),
    ],
)
def test_the_report_says_why_steps_were_eager(config, options, reason):
    _, report = answer(small(**config), tokens(40), 3, 1.0, {"backend": "auto"}, **options)
    ((found, steps),) = report.eager_reasons.items()
    assert (found.startswith(reason), steps, report.replayed_steps) == (True, 2, 0)


def test_a_users_hook_sees_every_step_and_transformers_own_cost_nothing():
    model, seen = small(layers=1), []
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1)):
        _, report = answer(model, tokens(40), 4, 1.0, output_hidden_states=False)
    assert (len(seen), report.replayed_steps) == (4, 0)
    model(tokens(4).to(DEVICE), output_hidden_states=True)
    assert answer(model, tokens(40), 4, 1.0)[1].replayed_steps == 2


@pytest.mark.parametrize("change", ["forward", "inputs", "global hook"])
def test_a_change_to_the_decoder_holds_in_every_step(change):
    model, prompt, results = small(layers=1), tokens(40).to(DEVICE), []
    decoder, stock = model.model, model.model.forward

    def other_tokens(keywords):
        return keywords | {"input_ids": keywords["input_ids"] // 2}

    if change == "forward":
        decoder.forward = lambda **keywords: stock(**other_tokens(keywords))
    for compiles in (True, False):
        with openattn.apply(model, 1.0, backend="triton", compile=compiles) as run, ExitStack() as hooks:
            if change == "inputs":
                hook = lambda module, args, keywords: (args, other_tokens(keywords))  # noqa: E731
                hooks.enter_context(decoder.register_forward_pre_hook(hook, with_kwargs=True))
            if change == "global hook":
                hook = lambda module, args, out: -out if module is decoder.layers[0] else None  # noqa: E731
                hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(hook))
            results.append(generate(model, prompt, 4))
        assert run.report().replayed_steps == (2 if compiles and change == "inputs" else 0)
    assert error(*results) < 0.01


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_a_step_that_fails_between_layers_loses_nothing(monkeypatch, kind):
    model, prompt, cache = small(), tokens(200), openattn.OpenAttentionCache()
    expected, _ = answer(model, prompt, 4, 0.2, {"compile": False})
    step, calls = compiled._compiled_layer_step(), iter(range(99))

    def failing(*arguments, **keywords):
        if next(calls) == 3:  # While the second step is captured.
            raise kind("no compiler")
        return step(*arguments, **keywords)

    monkeypatch.setattr(compiled, "_compiled_layer_step", lambda: failing)
    if kind is KeyboardInterrupt:
        with pytest.raises(kind):
            answer(model, prompt, 4, 0.2, cache=cache)
        assert cache.get_seq_length() == 201
        assert error(answer(model, prompt, 4, 1.0, cache=cache)[0], answer(model, prompt, 4, 1.0)[0]) < 0.01
    else:
        with pytest.warns(UserWarning, match="decodes eagerly"):
            found, report = answer(model, prompt, 4, 0.2)
        assert error(found, expected) < 0.01
        assert report.eager_reasons["compiling or capturing failed: no compiler"] == 2


def test_with_no_budget_an_index_is_built_once_dense_steps_have_lost_its_cost(monkeypatch):
    model, prompt = small(layers=1), tokens(7000)
    assert answer(model, prompt, 3, None)[1].dense_reasons["sparse would be slower here, and no budget was given"] == 2
    monkeypatch.setattr(break_even, "_REPLAYED_STEP", 0)
    monkeypatch.setattr(break_even, "_ANSWER", 0)
    monkeypatch.setattr(break_even, "_TOKEN_COST", 0)
    monkeypatch.setattr(break_even, "_BUILD", 1.5 * 7000 * 256)
    assert answer(model, prompt, 3, None)[1].sparse_calls == 0
    _, report = answer(model, prompt, 4, None)
    assert (report.sparse_calls, report.dense_calls) == (2, 2)


def test_with_no_budget_a_short_answer_on_an_index_stays_dense(monkeypatch):
    for name, cost in (("_REPLAYED_STEP", 0), ("_TOKEN_COST", 0), ("_ANSWER", 2.5 * 400 * 256)):
        monkeypatch.setattr(break_even, name, cost)
    monkeypatch.setitem(layout._AUTOMATIC, "two_level", (40, 0.01))
    model, prompt = small(layers=1), tokens(405)
    with openattn.apply(model, lloyd_rounds=0):
        cache = openattn.index(model, prompt[:, :400])
    assert [answer(model, prompt, length, None, cache=cache)[1].sparse_calls for length in (2, 3)] == [0, 2]


def test_with_no_budget_no_token_waits_for_more_than_one_layers_index(monkeypatch):
    monkeypatch.setattr(break_even, "_REPLAYED_STEP", 0)
    monkeypatch.setattr(break_even, "_ANSWER", 0)
    monkeypatch.setattr(break_even, "_BUILD", 0)
    monkeypatch.setitem(layout._AUTOMATIC, "two_level", (40, 0.01))
    model, prompt, cache, built = small(layers=3), tokens(400), openattn.OpenAttentionCache(), []
    count = lambda ids, scores: built.append(sum(bool(layer.clusters.index) for layer in cache.kv.layers)) or False  # noqa: E731

    found, report = answer(model, prompt, 5, None, cache=cache, stopping_criteria=[count])

    assert built == [0, 1, 2, 3, 3]
    assert (report.sparse_calls, report.dense_reasons["the index is being built, a layer at each step"]) == (6, 6)
    assert error(found[:, :3], answer(model, prompt, 3, 1.0)[0]) < 0.01
    for layer in cache.kv.layers:
        (fitted,), index = layer.clusters.fit.layouts, layer.clusters.index
        assert index.counts.sum() == index.seq_lens[0] - fitted.sink - fitted.recent


@needs_gpu
def test_answers_leave_no_memory_behind():
    model, reserved = small(), []
    for _ in range(12):
        answer(model, tokens(300), 4, 0.2)
        reserved.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert reserved[-1] == reserved[3]


@needs_gpu
def test_sampling_is_as_seeded_in_stock_in_any_mode_and_emptying_the_allocator_harms_no_graph():
    model, prompt = small(hidden_size=2048, intermediate_size=4096), tokens(40).to(DEVICE)
    empty = lambda ids, scores: torch.cuda.empty_cache() or scores  # noqa: E731

    def sample():
        torch.manual_seed(1)
        model.generate(prompt, do_sample=True, max_new_tokens=6, logits_processor=[empty])
        return torch.rand(1, device=DEVICE).item()

    expected = sample()
    with openattn.apply(model) as run:
        for mode in (torch.inference_mode, nullcontext, nullcontext):
            with mode():
                assert sample() == expected
    assert run.report().replayed_steps == 12


@needs_gpu
def test_another_thread_can_sample_during_a_capture(monkeypatch):
    step, draws = compiled._compiled_layer_step(), []

    def sampling_step(*arguments, **keywords):
        with ThreadPoolExecutor() as threads:
            draws.append(threads.submit(lambda: torch.rand(1, device=DEVICE).item()).result())
        return step(*arguments, **keywords)

    monkeypatch.setattr(compiled, "_compiled_layer_step", lambda: sampling_step)
    assert answer(small(), tokens(40), 4, 1.0)[1].replayed_steps == 2
    assert len(set(draws)) == 4


@pytest.mark.parametrize("apply", [{}, {"compile": False}, {"backend": "torch"}])
def test_the_reports_error_is_that_of_the_attention(apply, monkeypatch):
    for module, name in (("replay", "REPLAYED_PERIOD"), ("eager", "EAGER_PERIOD")):
        monkeypatch.setattr(f"openattn_plugin.attention.{module}.{name}", 1)
    model, prompt, outputs = small(layers=1), tokens(300), []
    _, report = answer(model, prompt, 4, 0.1, apply)
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0]))
    assert [answer(model, prompt, 4, budget, apply)[1].error > 0 for budget in (0.1, 1.0)] == [True, False]
    errors = [error(found, dense) for found, dense in zip(outputs[1:4], outputs[5:], strict=True)]
    assert report.error == pytest.approx(sum(errors) / 3, rel=0.05)
