import math

import pytest
import torch
import torch.nn.functional as F

import openattn_plugin as openattn
from openattn_plugin.attention import prefill_plan
from openattn_plugin.prefill import attention, selection
from sparseattn_core.block_sparse.causal import attend_causally
from tests.openattn.families import inputs_of, model_of
from tests.openattn.tiny import cache_of, generate, llama, tokens, with_cache
from tests.support import DEVICE, KERNEL_DTYPES, error, needs_gpu

BACKENDS = [("torch", torch.float64), ("triton", torch.half), pytest.param("triton", torch.bfloat16, marks=needs_gpu)]


def operands(num_queries, num_keys, dtype, heads=4, head_dim=64):
    shapes = (heads, num_queries), (2, num_keys), (2, num_keys)
    return [torch.randn(*shape, head_dim).to(DEVICE, dtype) for shape in shapes]


def from_the_definition(q, k, v, mask, scale):
    """Dense causal attention, in which a dropped block's keys and values are their groups' means."""
    q, k, v = q.double(), *(x.double().repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    position = torch.arange(k.shape[1], device=q.device)
    query = position[-q.shape[1] :, None]
    is_exact = mask[:, query // 128 - query[0] // 128, position // 128] | (position // 128 == query // 128)
    pooled_k, pooled_v = (F.avg_pool1d(x.mT, 32, ceil_mode=True).mT[:, position // 32] for x in (k, v))
    weights = (scale * (q @ k.mT).where(is_exact, q @ pooled_k.mT)).where(position <= query, -math.inf).softmax(-1)
    return ((weights * is_exact) @ v + (weights * ~is_exact) @ pooled_v).transpose(0, 1)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize(("num_queries", "num_keys", "size"), [(400, 400, 1), (300, 777, 1), (256, 512, 40)])
def test_causal_attention_is_as_defined(backend, dtype, num_queries, num_keys, size):
    q, k, v = operands(num_queries, num_keys, dtype)
    blocks = math.ceil(num_keys / 128)
    mask = (torch.rand(4, blocks, blocks, device=DEVICE) < 0.5).tril(-1)[:, (num_keys - num_queries) // 128 :]
    found = attend_causally(q, k, v, mask, size / 8, backend)
    assert error(found, from_the_definition(q, k, v, mask, size / 8)) < max(4 * torch.finfo(dtype).eps, 1e-9)


@needs_gpu
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(("heads", "head_dim"), [(2, 128), (8, 128), (6, 64)])
@pytest.mark.filterwarnings("error:Sparse attention takes its general kernel")
def test_the_kernels_agree_with_the_pytorch_path_on_a_long_sequence(dtype, heads, head_dim):
    q, k, v = operands(5000, 9100, dtype, heads, head_dim)
    scores = [selection.score_blocks(q, k, 0.3, backend) for backend in ("triton", "torch")]
    assert error(*scores) < 1e-3
    mask = selection.keep_blocks(scores[0], 8900, 0.3)
    expected = attend_causally(q.float(), k.float(), v.float(), mask, 0.3, "torch")
    assert error(attend_causally(q, k, v, mask, 0.3, "triton"), expected) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_a_blocks_score_is_the_root_mean_square_of_its_mass(backend, dtype):
    q, k, _ = operands(1100, 1300, dtype, heads=2)
    positions = selection.sample_positions(200, 1300, DEVICE)
    assert (positions // 128 == torch.arange(1, 11, device=DEVICE)[:, None]).all()
    assert len(set((positions[3] % 8).tolist())) == 8
    logits = 0.3 * q[:, positions.flatten() - 200].double() @ k.double().mT
    weights = logits.where(torch.arange(1300, device=DEVICE) <= positions.view(-1, 1), -math.inf).softmax(-1)
    expected = F.pad(weights, (0, 108)).view(2, 10, 16, 11, 128).sum(-1).square().mean(2).sqrt()
    assert error(selection.score_blocks(q, k, 0.3, backend), expected) < 1e-4


def test_a_row_keeps_the_first_block_the_one_before_its_own_and_the_best():
    scores = torch.zeros(1, 3, 10)
    scores[..., 2], scores[..., 4], scores[..., 9] = 0.002, 0.2, 0.5

    def kept(density):
        return [row.nonzero()[:, 0].tolist() for row in selection.keep_blocks(scores, 9 * 128 + 5, density)[0]]

    assert kept(None) == [[0, 4, 6], [0, 4, 7], list(range(9))]
    assert selection.keep_blocks(torch.full((1, 1, 1000), 0.001), 2**20, None).sum() == 999  # Even attention.
    assert kept(0.55) == [[0, 4, 6], [0, 2, 4, 7], list(range(9))]


def answer(model, prompt, apply=None, cache=None, **options):
    with openattn.apply(model, **{"budget": 1.0, "prefill": "sparse", "prefill_density": 0.3, **(apply or {})}) as run:
        return generate(model, prompt, 3, cache, **options), run.report()


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_vl"])
def test_with_every_block_it_is_stock_and_with_fewer_the_report_says_so(name):
    options = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 600} if "gemma" in name else {}
    model, (prompt, inputs) = model_of(name, **options), inputs_of(name, 1100)
    stock, (whole, _) = generate(model, prompt, 3, **inputs), answer(model, prompt, {"prefill_density": 1.0}, **inputs)
    found, report = answer(model, prompt, **inputs)
    assert error(whole, stock) < 1e-4
    assert not torch.equal(found, whole)
    assert 0.4 < report.prefill_density < 0.8
    assert report.sparse_prefill_calls + report.dense_reasons.get("prefill", 0) == len(model.get_decoder().layers)


@pytest.mark.parametrize("apply", [{}, {"prefill_density": None}, {"prefill": "dense", "prefill_density": None}])
def test_each_sequence_of_a_padded_batch_is_as_if_alone(apply, monkeypatch):
    monkeypatch.setattr(prefill_plan, "_LEAST_BY_SEQUENCE", 0)
    monkeypatch.setattr(attention, "_MOST_PAIRS", 1)
    model, prompts = llama().double(), tokens(1000, batch=3)
    prompts[1, :333] = prompts[2, :5] = prompts[2, 400:470] = 0
    with monkeypatch.context() as patch:
        patch.setattr("openattn_plugin.integrations.transformers.runner.unread_mask", None)
        with pytest.raises(TypeError, match="not callable"):  # No mask is made.
            answer(model, prompts, apply)
    for prompt, found in zip(prompts, answer(model, prompts, apply)[0], strict=True):
        assert error(found, answer(model, prompt[prompt != 0][None], apply)[0][0]) < 1e-5


def test_dense_attention_by_sequence_makes_no_mask(monkeypatch):
    masks = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, mask, **_: masks.append(mask) or q)
    attention.attend_densely(*operands(300, 500, torch.half), 0, scale=1)
    assert (masks[0].seq_len_q, masks[0].seq_len_kv, masks[0].numel()) == (300, 500, 0)


def test_a_gap_in_the_mask_is_as_in_stock_under_autocast_and_when_a_later_step_shows_it(monkeypatch):
    monkeypatch.setattr(prefill_plan, "_LEAST_BY_SEQUENCE", 0)
    model, prompts = llama(initializer_range=0.1), tokens(200, batch=2)
    mask = torch.ones_like(prompts)
    mask[1, 50:120] = 0

    @torch.no_grad()
    def outputs(cache):
        with torch.autocast("cpu", torch.bfloat16):
            rounded = generate(model, prompts, 1, attention_mask=mask)
        output = model(prompts, attention_mask=mask, logits_to_keep=1, **with_cache(model, cache))
        return rounded, model(prompts[:, :1], **with_cache(model, cache_of(model, output))).logits

    stock = outputs(None)
    with openattn.apply(model, 1.0):
        found = outputs(openattn.OpenAttentionCache())
    assert error(found[0], stock[0]) < 0.02
    assert error(found[1], stock[1]) < 1e-5


def test_chunks_of_whole_blocks_change_nothing_and_others_lose_no_token():
    model, prompt = llama().double(), tokens(1100)
    whole, report = answer(model, prompt)
    chunked, chunked_report = answer(model, prompt, prefill_chunk_size=256)
    assert error(chunked, whole) < 1e-5
    assert chunked_report.prefill_density == pytest.approx(report.prefill_density, abs=0.15)
    ragged, _ = answer(model, prompt, {"prefill_density": 1.0}, prefill_chunk_size=300)
    assert error(ragged, generate(model, prompt, 3)) < 1e-5


def test_a_second_turn_is_sparse_too_and_a_rewind_keeps_nothing_of_the_tokens_that_it_drops(tmp_path):
    model, first = llama().double(), tokens(1200)
    second = torch.cat([first[:, :700], tokens(500)], dim=1)
    answers = []
    for earlier in (first, torch.cat([first[:, :700], tokens(500)], dim=1)):
        earlier[0, 700] = 1
        answer(model, earlier, cache=(cache := openattn.OpenAttentionCache()))
        cache.save(tmp_path / "chat", overwrite=True)
        assert openattn.OpenAttentionCache.load(tmp_path / "chat", model).kv.state.sparse_len == 1200 - 128
        answers.append(answer(model, second, cache=cache))
    assert torch.equal(answers[0][0], answers[1][0])
    assert answers[0][1].sparse_prefill_calls == 2


def test_what_wants_the_prompts_own_outputs_stays_dense():
    model, prompt = llama(), tokens(700)
    stock = model(prompt).logits
    with torch.no_grad(), openattn.apply(model, prefill="sparse", prefill_density=0.3) as run:
        assert torch.equal(model(prompt, **with_cache(model, openattn.OpenAttentionCache())).logits, stock)
        generate(model, prompt, 1, output_hidden_states=True)
        generate(model, F.pad(prompt, (0, 3)), 1)  # Its answer follows padding.
        assert (run.report().sparse_prefill_calls, run.report().prefill_density) == (0, 1)
        output = model(prompt, logits_to_keep=1, **with_cache(model, openattn.OpenAttentionCache()))
        assert (run.report().sparse_prefill_calls, cache_of(model, output).get_seq_length()) == (2, 700)


@pytest.mark.parametrize(
    ("apply", "length", "in_generate", "in_index"),
    [
        ({}, 700, 2, 0),
        ({}, 599, 0, 0),
        ({"prefill": "sparse"}, 599, 2, 2),
        ({"prefill": "dense"}, 700, 0, 0),
        ({"budget": 1.0}, 700, 0, 0),
        ({"preset": "paper"}, 700, 0, 0),
    ],
)
def test_auto_is_sparse_only_for_a_long_prompt_that_is_no_index(apply, length, in_generate, in_index, monkeypatch):
    for name, value in (("_LEAST_AUTOMATIC_LEN", 600), ("_LEAST_AUTOMATIC_NEW", 200)):
        monkeypatch.setattr(prefill_plan, name, value)
    monkeypatch.setattr(prefill_plan, "choose_backend", lambda *arguments: ("triton", None))
    model, prompt = llama(), tokens(length)
    with openattn.apply(model, **apply) as run:
        generate(model, prompt, 1)
        assert run.report().sparse_prefill_calls == in_generate
        generate(model, torch.cat([prompt, tokens(700)], dim=1), 1, openattn.index(model, prompt))
        assert run.report().sparse_prefill_calls == in_generate + in_index


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        ({"prefill": "fast"}, "prefill must be one of"),
        ({"prefill_density": 0}, "prefill_density must be above 0"),
        ({"prefill_density": 0.2, "budget": 1.0}, "this prefill is dense"),
        ({"budget": "auto"}, "or 'adaptive'"),
    ],
)
def test_a_bad_option_is_named(apply, message):
    with pytest.raises(ValueError, match=message):
        openattn.apply(llama(), **apply)
