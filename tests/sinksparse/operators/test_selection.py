"""Run-time selection. Its kernels are compiled where there is a GPU, and interpreted elsewhere."""

import math

import pytest
import torch
import torch.nn.functional as F

from sinksparse_plugin import sparse_attention
from sinksparse_plugin.kernels.blocks import Blocks
from sinksparse_plugin.selection import attention, reference
from sinksparse_plugin.selection.regrouping import regroup
from sinksparse_plugin.selection.sampling import sample_positions
from sinksparse_plugin.selection.steps import steps_for
from sparseattn_core.block_sparse.bits import pack_bits, unpack_bits
from sparseattn_core.jit import rehearse
from tests.support import DEVICE, KERNEL_DTYPES, error, needs_gpu


def clumpy(num_queries, num_keys=None, heads=2, head_dim=16, batch=1, noise=0.3):
    """Tokens of a few kinds in no order, whose queries attend to their own kind."""
    centres = 2.2 * head_dim**-0.25 * torch.randn(batch, heads, 8, head_dim)
    kinds = (torch.randint(8, [n]) for n in (num_queries, num_keys or num_queries))
    q, k = (centres[:, :, kind] + noise * torch.randn(batch, heads, len(kind), head_dim) for kind in kinds)
    return q, k, torch.randn_like(k) + k


def dense(q, k, v, key_mask=None, scale=None):
    mask = None if key_mask is None else key_mask[:, None, None]
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, scale=scale, enable_gqa=True)


def on(backend, *tensors):
    if backend == "triton":
        pytest.importorskip("triton")
    return [x.to(DEVICE, torch.half) if backend == "triton" else x for x in tensors]


backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def test_the_output_is_hybrid_attention_plus_each_groups_correction(monkeypatch):
    (q, k, v), seen = (x.double() for x in clumpy(150, heads=1)), {}
    monkeypatch.setattr(attention, "regroup", lambda *args: seen.setdefault("orders", regroup(*args)))
    monkeypatch.setattr(reference, "keep_best", lambda *x, f=reference.keep_best: seen.setdefault("bits", f(*x)))
    found, (q, k, v) = sparse_attention(q, k, v, 0.3, block_size=16)[0, 0], (x[0, 0] for x in (q, k, v))
    ((q_order,), (k_order,), *_), bits = seen.values()
    kept = unpack_bits(bits[0, 0], 10)

    def hybrid(query, row):
        logits, values = [], []
        for n, group in enumerate(k_order.split(4)):
            keys, own = (x[group] if kept[row, n // 4] else x[group].mean(0).expand(len(group), -1) for x in (k, v))
            logits, values = [*logits, keys @ query / 4], [*values, own]
        return torch.cat(logits).softmax(0) @ torch.cat(values)

    assert int(kept.sum()) in (29, 30)
    assert kept.any(-1).all()
    for n, group in enumerate(q_order.split(4)):
        mean = q[group].mean(0)
        correction = (k @ mean / 4).softmax(0) @ v - hybrid(mean, n // 4)
        torch.testing.assert_close(found[group], torch.stack([hybrid(x, n // 4) + correction for x in q[group]]))


def test_the_error_falls_with_the_density_and_is_far_below_that_without_regrouping(monkeypatch):
    q, k, v = clumpy(1500)
    errors = [
        error(sparse_attention(q, k, v, density, block_size=32), dense(q, k, v)) for density in (0.05, 0.2, 0.9, 1)
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[2] < 1e-3
    unsorted = torch.arange(1500).expand(2, -1)
    monkeypatch.setattr(attention, "regroup", lambda *args: (unsorted, unsorted, *regroup(*args)[2:]))
    assert errors[1] < error(sparse_attention(q, k, v, 0.2, block_size=32), dense(q, k, v)) / 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter reports the padding's NaN.
@backends
@pytest.mark.parametrize(("num_queries", "num_keys"), [(257, 257), (40, 333), (200, 470), (333, 200)])
def test_any_lengths_with_padding_shared_key_heads_and_a_scale(backend, num_queries, num_keys):
    q, k, v = on(backend, *clumpy(num_queries, num_keys, heads=1, head_dim=64))
    q, key_mask = torch.cat([q, q.flip(2)], dim=1), (torch.rand(1, num_keys) < 0.8).to(q.device)
    expected = dense(q, k, v, key_mask, 0.1)
    k[:, :, ~key_mask[0]] = v[:, :, ~key_mask[0]] = torch.nan
    found = sparse_attention(q, k, v, 0.999, scale=0.1, key_mask=key_mask, block_size=64, backend=backend)
    assert error(found, expected) < 0.02


@backends
@pytest.mark.parametrize("case", ["equal keys", "zero queries", "large activations"])
def test_cases_whose_answer_is_known(backend, case):
    q, k, v = clumpy(300, heads=1, head_dim=64)
    if case == "large activations":
        q, k, v, density, tolerance = q / 1000, 1000 * k, 3000 * v, 0.999, 0.02
    else:
        q, k = (0 * q, k) if case == "zero queries" else (q, k[:, :, :1].repeat(1, 1, 300, 1))
        v, density, tolerance = v + 1, 0.1, 2e-3
    q, k, v = on(backend, q, k, v)
    assert error(sparse_attention(q, k, v, density, block_size=64, backend=backend), dense(q, k, v)) < tolerance


@pytest.mark.parametrize("density", [0.01, 0.5, 0.99])
def test_the_density_is_kept_even_when_most_scores_underflow(density, monkeypatch):
    (q, k, v), masks = torch.randn(3, 1, 2, 256, 16), []
    monkeypatch.setattr(reference, "keep_best", lambda *x, f=reference.keep_best: masks.append(f(*x)) or masks[0])
    sparse_attention(100 * q, k, v, density, block_size=8)
    assert unpack_bits(masks[0], 32).float().mean().item() == pytest.approx(max(density, 1 / 32), abs=1e-3)
    assert masks[0].any(-1).all()


@pytest.mark.parametrize("density", [0.001, 0.15, 0.7])
@pytest.mark.parametrize("power", [5, 300])  # At the second, most scores are zero.
def test_the_kernels_keep_the_best_scores_and_the_density(density, power):
    pytest.importorskip("triton")
    scores = torch.rand(2, 45, 45, device=DEVICE) ** power
    scores[:, :, 7], scores[:, 40:], scores[:, :, 43:] = torch.inf, -1, -1
    found, expected = (unpack_bits(steps_for(x).keep_best(scores, density)[0], 45) for x in ("triton", "torch"))
    assert int(found.sum()) == pytest.approx(int(expected.sum()), rel=0.01)
    assert scores[~found].max() <= 1.01 * scores[found].min() + 1e-38
    assert found[scores.isinf()].all()
    assert not found[scores < 0].any()


@backends
def test_a_sample_with_no_valid_key_gets_zeros(backend):
    q, k, v = on(backend, *clumpy(260, heads=1, head_dim=64))
    key_mask = torch.zeros(1, 260, dtype=torch.bool)
    assert not sparse_attention(q, k, v, key_mask=key_mask, block_size=64, backend=backend).any()


@pytest.mark.parametrize("length", [16, 200])
def test_autocast_sets_the_dtype_as_it_does_for_dense_attention(length):
    q, k, v = clumpy(length)
    with torch.autocast("cpu"):
        found = sparse_attention(q, k, v.bfloat16(), 0.3, block_size=8)
    assert torch.equal(found, sparse_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), 0.3, block_size=8))


def test_a_sample_gets_the_same_result_in_any_batch_and_no_random_number_is_drawn():
    q, k, v = (x.to(DEVICE, torch.half) for x in clumpy(700, batch=3, head_dim=64))
    state = torch.get_rng_state()
    assert torch.equal(sparse_attention(q, k, v)[1:2], sparse_attention(q[1:2], k[1:2], v[1:2]))
    assert torch.equal(torch.get_rng_state(), state)


def test_gradients_are_those_of_the_function_with_its_selection_held():
    inputs = [x.double().requires_grad_() for x in clumpy(70, heads=1, head_dim=4)]
    assert torch.autograd.gradcheck(
        lambda *x: sparse_attention(*x, 0.3, block_size=16), inputs, eps=1e-9, atol=1e-4, fast_mode=True
    )


def test_it_compiles_with_no_graph_break():
    q, k, v = clumpy(600)
    compiled = torch.compile(sparse_attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, 0.3), sparse_attention(q, k, v, 0.3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"density": 0}, "density must be"),
        ({"block_size": 48}, "power of two"),
        ({"k": torch.zeros(1, 3, 600, 16), "v": torch.zeros(1, 3, 600, 16)}, "heads that divide"),
        ({"v": torch.zeros(1, 2, 600, 16).half()}, "v is torch.float16"),
        ({"key_mask": torch.ones(1, 600)}, "key_mask must be bool"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        sparse_attention(**dict(zip("qkv", clumpy(600), strict=True)) | change)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(("block_size", "head_dim", "exact", "absent"), [(64, 64, 0, 100), (128, 128, 145, 0)])
@pytest.mark.parametrize("rounding", [(False, False), (True, True)])
def test_each_kernel_gives_what_its_reference_does(dtype, rounding, block_size, head_dim, exact, absent):
    pytest.importorskip("triton")
    masked, results = 17 * block_size + 9, []
    inputs = [x[0].to(DEVICE, dtype) for x in clumpy(masked + exact, head_dim=head_dim)]
    order = torch.stack([torch.cat([torch.randperm(masked), torch.arange(masked, masked + exact)]) for _ in range(2)])
    order, bits = order.int().to(DEVICE), pack_bits(torch.rand(1, 2, 18, 18) < 0.3).to(DEVICE)
    k_order, scale = order.clone(), math.log2(math.e) / head_dim**0.5
    k_order[:, masked - absent : masked] = -1
    padding = (torch.rand(1, exact, device=DEVICE) < 0.7, None) if exact else (None, order.new_tensor(masked - absent))
    for steps in map(steps_for, ("triton", "torch")):
        tokens, groups, variances = steps.gather_tokens(*inputs, order, k_order, masked, block_size // 4, *rounding)
        blocks, spreads = (
            Blocks(tokens, groups, block_size, exact, *padding),
            steps.pool_groups(inputs[0], order, masked, block_size // 4)[1],
        )
        masses = steps.block_masses(blocks, scale)
        scores, heaviest = steps.score_blocks(masses, spreads, variances, blocks, 17)
        found = [spreads[:, :72], variances[:, :72], groups.log2_counts[:, :72].exp2(), scores < 0]
        found += [masses[0].exp2(), masses[1][..., :18].exp2(), steps.corrections(blocks, bits, masses, scale)]
        if not any(rounding):
            found += [tokens.q, groups.means.q[:, :, :72], scores.isinf(), heaviest[:, :17]]
            found.append(scores.nan_to_num(posinf=0).clamp(min=0))
        else:  # Centring takes the same from all of a mean query's logits.
            found[4:6] = (x / found[4].sum(-1, keepdim=True) for x in found[4:6])
        results.append(found)
    assert max(error(*pair) for pair in zip(*results, strict=True)) < (
        0.1 if any(rounding) else 2 * torch.finfo(dtype).eps
    )


@pytest.mark.parametrize(("length", "run_len", "leaf_len"), [(700, 256, 16), (512, 2048, 8)])
def test_the_kernels_sort_as_the_reference_does(length, run_len, leaf_len):
    (features,) = on("triton", torch.randn(2, length, 32) * torch.linspace(3, 0.1, 32))
    start = torch.arange(length, device=DEVICE).int().repeat(2, 1)
    start[:, -9:], both = -1, [steps_for("triton"), reference]
    found, expected = (steps.halve(features, start.clone(), run_len, leaf_len) for steps in both)
    assert torch.equal(found.sort().values, start.sort().values)
    assert torch.equal(found < 0, start < 0)
    # A near tie in one level changes the levels below it, so what is compared is how alike a leaf's tokens are.
    spreads = [
        reference.take(features.float(), x)[:, :480].unflatten(1, (-1, leaf_len)).var(2).mean().item()
        for x in (found, expected, start)
    ]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.02)
    assert spreads[0] < 0.9 * spreads[2]
    anchors = reference.take(features, found[:, :40])
    assert torch.eq(*(steps.nearest_anchors(features, anchors) for steps in both)).float().mean() > 0.99


@backends
@pytest.mark.parametrize("head_dim", [64, 128])
def test_distances_between_features_are_those_between_products(backend, head_dim):
    mixing = torch.linalg.qr(torch.randn(head_dim, head_dim)).Q * 0.8 ** torch.arange(head_dim)[:, None]
    q, k = on(backend, *(40 * torch.randn(2, length, head_dim) @ mixing + 3 for length in (600, 700)))
    samples = sample_positions(512, 600, None, q.device)
    features, units = steps_for(backend).token_features(q, k, samples)
    others = k[:, samples[1]].double() - k[:, samples[1]].double().mean(1, keepdim=True), q[:, samples[0]].double()
    for x, y, found, unit in zip((q, k), others, features.double(), units, strict=True):
        expected = (x.double().diff(dim=1) @ y.mT).square().mean(-1)
        assert error(found[:, : x.shape[1]].diff(dim=1).square().sum(-1) * unit[:, None], expected) < 0.02


@needs_gpu
def test_the_kernels_never_wait_for_the_device_and_are_as_close_to_dense_as_the_reference():
    q, k, v = (x.to(DEVICE, torch.bfloat16) for x in clumpy(9001, head_dim=128))
    key_mask, expected = torch.ones(1, 9001, dtype=torch.bool, device=DEVICE), dense(q, k, v)
    for mask in (None, key_mask):
        first = sparse_attention(q, k, v, key_mask=mask)
        try:
            torch.cuda.set_sync_debug_mode("error")
            second = sparse_attention(q, k, v, key_mask=mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(first, second)
        assert error(first, expected) < 1.2 * error(sparse_attention(q, k, v, backend="torch"), expected)


@pytest.mark.parametrize("rounding", [{"precision": "16bit"}, {"int8_qk": True}])
def test_a_rehearsal_runs_to_its_end_tunes_nothing_and_leaves_the_inputs_alone(rounding, monkeypatch):
    monkeypatch.setattr("sparseattn_core.block_sparse.kernels.tiles.is_hopper", lambda device: False)
    monkeypatch.setattr("sparseattn_core.block_sparse.kernels.attention._tuned_kernel", None)
    before = [x.to(DEVICE, KERNEL_DTYPES[0]) for x in clumpy(600, head_dim=64)]
    tensors, results = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in before], []
    options = 0.3, attention.selection_pattern(64, **rounding), 0, None, "triton"
    rehearse(lambda: results.append(attention.attend_selected(*tensors, *options, overwrites=True)))
    assert len(results) == 1
    assert all(map(torch.equal, tensors, before))
