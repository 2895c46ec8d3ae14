"""The Triton kernels: compiled where there is a GPU, and in the interpreter elsewhere."""

import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from sinksparse_plugin import block_mass, hybrid_attention
from sinksparse_plugin.attention.layer import attend_projections
from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.block_sparse.attention import attend
from sparseattn_core.block_sparse.bits import pack_bits
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.pattern import Pattern
from tests.sinksparse.reference import mass_by_token, random_mask, single_softmax
from tests.support import DEVICE, KERNEL_DTYPES, ON_GPU, assert_as_good_as, error, needs_gpu

pytest.importorskip("triton")


def inputs(tokens, head_dim, dtype, batch=2, heads=2):
    """Laid out as the models have them, with an offset, so that a wrong stride or a lost key shows."""
    return list((torch.randn(3, batch, tokens, heads, head_dim, device=DEVICE) + 0.3).to(dtype).transpose(2, 3))


def padding(kind, tokens):
    if kind == "scattered":
        return (torch.rand(2, tokens, device=DEVICE) < 0.7) & (torch.arange(tokens, device=DEVICE) // 16 != 1)
    return kind and torch.arange(tokens, device=DEVICE) < torch.tensor([[tokens], [tokens - 13]], device=DEVICE)


def check(q, k, v, *arguments, **options):
    found = hybrid_attention(q, k, v, *arguments, **options, backend="triton")
    exact = single_softmax(q.double(), k.double(), v.double(), *arguments, **options)
    assert_as_good_as(found, single_softmax(q, k, v, *arguments, **options), exact)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("compensation", ["paper", "disjoint", "none"])
@pytest.mark.parametrize(
    ("tokens", "exact_tokens", "padded", "head_dim", "block_size", "group_size"),
    [
        (256, 0, None, 64, 64, 16),
        (333, 0, None, 128, 128, 16),
        (63, 0, None, 64, 64, 16),
        (300, 45, "tail", 128, 64, 4),
        (401, 145, None, 64, 128, 32),
        (211, 0, "scattered", 64, 64, 1),
    ],
)
def test_attention_matches_one_softmax(
    dtype, compensation, tokens, exact_tokens, padded, head_dim, block_size, group_size
):
    mask = random_mask(2, 2, blocks=math.ceil((tokens - exact_tokens) / block_size), device=DEVICE)
    options = {"exact_tokens": exact_tokens, "key_mask": padding(padded, tokens)}
    check(*inputs(tokens, head_dim, dtype), mask, block_size, group_size, compensation, **options)


@needs_gpu
@pytest.mark.parametrize("compensation", ["paper", "disjoint", "none"])
@pytest.mark.parametrize(
    ("tokens", "exact_tokens", "padded", "head_dim"),
    [(77, 0, None, 128), (2304, 0, None, 128), (2500, 301, "tail", 64)],
)
def test_hoppers_programs_take_several_turns_each(compensation, tokens, exact_tokens, padded, head_dim):
    mask = random_mask(2, 9, blocks=math.ceil((tokens - exact_tokens) / 128), device=DEVICE)
    mask[:, 0], mask[:, 1, :, 1:] = True, False
    mask[:, 1, :, 0] = True
    options = {"exact_tokens": exact_tokens, "key_mask": padding(padded, tokens)}
    check(*inputs(tokens, head_dim, torch.bfloat16, 2, 9), mask, 128, 16, compensation, **options)


@pytest.mark.parametrize("leading", [(), (2,), (2, 1)])
def test_a_mask_is_broadcast(leading):
    check(*inputs(150, 64, torch.float16), random_mask(*leading, blocks=3, device=DEVICE), 64, 16, "disjoint")


def test_a_long_row_takes_several_tiles_of_groups():
    check(*inputs(1100, 64, torch.float16, 1, 1), random_mask(blocks=18, density=0.2, device=DEVICE), 64, 8, "disjoint")


def test_views_that_a_descriptor_cannot_address():
    q, k, v = torch.randn(3, 1, 2, 130, 65, device=DEVICE).half()[..., 1:]
    check(q, k[:, :1].expand_as(k), v, random_mask(blocks=3, device=DEVICE), 64, 16, "disjoint")


def test_a_full_mask_with_groups_of_one_is_dense_attention():
    q, k, v = inputs(150, 64, torch.float16)
    found = hybrid_attention(q, k, v, torch.ones(3, 3, dtype=torch.bool), 64, 1, "paper", backend="triton")
    exact, eager = ((q.to(t) @ k.to(t).mT / 8).softmax(-1) @ v.to(t) for t in (torch.float64, torch.float16))
    assert_as_good_as(found, eager, exact)


@pytest.mark.parametrize("query_size", [1 / 3000, 3000])
def test_float16_is_right_with_activations_in_the_thousands(query_size):
    (q, k, v), mask = inputs(200, 64, torch.float16), random_mask(blocks=4, device=DEVICE)
    q, k, v = query_size * q, 3000 * k, 3000 * v
    exact = single_softmax(q.double(), k.double(), v.double(), mask, 64, 16, "disjoint")
    assert error(hybrid_attention(q, k, v, mask, backend="triton"), exact) < 2e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter reports the overflow.
@pytest.mark.parametrize("shift", [0, 30, -30, 300, -300])
@pytest.mark.parametrize("block_size", [64, pytest.param(128, marks=needs_gpu)])
def test_logits_far_from_those_of_a_querys_neighbours_are_repaired(shift, block_size):
    # In the interpreter float32 stands in for bfloat16, whose range it has.
    q, k, v = inputs(300, 64, torch.bfloat16 if ON_GPU else torch.float32)
    q[..., 0] = 8
    k[:, :, :block_size, 0] += shift
    mask = ~torch.eye(math.ceil(280 / block_size), dtype=torch.bool, device=DEVICE).expand(1, 2, -1, -1)
    pattern = Pattern(block_size=block_size, group_size=16, compensation="none")
    found = attend(q, k, v, BlockMask(pack_bits(mask)), pattern, 20, None, "triton").transpose(1, 2)
    exact = single_softmax(q.double(), k.double(), v.double(), mask, block_size, 16, "none", 20)
    assert error(found, exact) < (4e-3 if ON_GPU else 1e-4)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("norm", "tokens", "exact", "head_dim", "group_size", "compensation", "is_reordered"),
    [
        ("all heads", 203, 0, 128, 32, "disjoint", True),
        ("each head", 230, 45, 64, 16, "disjoint", True),
        ("each head", 150, 22, 64, 7, "paper", False),
        (None, 128, 0, 64, 64, "none", False),
    ],
)
def test_the_fused_layer_is_norms_rotary_position_order_and_attention(
    dtype, norm, tokens, exact, head_dim, group_size, compensation, is_reordered
):
    q, k, v = (2 * torch.randn(2, tokens, 3, 3, head_dim, device=DEVICE) + 0.3).to(dtype).unbind(2)  # As when fused.
    turns = torch.polar(*torch.ones(2, 2, tokens, head_dim // 2, device=DEVICE).uniform_(0, 6)).sgn()
    span = head_dim * (3 if norm == "all heads" else 1)
    weights = torch.randn(2, span, device=DEVICE).add(1).to(dtype) if norm else (None, None)
    given = Projections(q, k, v, turns.real, turns.imag, *weights, 0.1)
    masked, mask = tokens - exact, random_mask(1, 3, blocks=math.ceil((tokens - exact) / 64), device=DEVICE)
    order = torch.cat([torch.randperm(masked) if is_reordered else torch.arange(masked), torch.arange(masked, tokens)])
    order, key_mask = order.to(DEVICE), padding("tail", tokens) if exact else None

    def expected(dtype):
        def turned(x, weight):
            x = x.double()
            if norm:
                spans = x.reshape(2, tokens, -1, span)
                x = (spans * (spans.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight).view_as(x)
            return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns[:, :, None]).flatten(3)

        ready = (x.to(dtype)[:, order].transpose(1, 2) for x in (turned(q, weights[0]), turned(k, weights[1]), v))
        out = single_softmax(*ready, mask, 64, group_size, compensation, exact, key_mask)
        return out.transpose(1, 2)[:, order.argsort()]

    pattern = Pattern(block_size=64, group_size=group_size, compensation=compensation)
    tail = key_mask[:, masked:] if exact else None
    for backend in ("triton", "torch"):
        arguments = order if is_reordered else None, BlockMask(pack_bits(mask)), pattern, exact, tail, backend
        assert_as_good_as(attend_projections(given, *arguments), expected(dtype), expected(torch.float64))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("tokens", "exact_tokens", "head_dim", "block_size", "compensation"),
    [(333, 0, 128, 128, "disjoint"), (300, 45, 64, 64, "paper"), (200, 0, 64, 64, "none")],
)
@pytest.mark.parametrize("rounding", [{"int8_qk": True}, {"precision": "8bit"}])
def test_8_bit_products_match_the_pytorch_path_and_offsets_cost_nothing(
    dtype, tokens, exact_tokens, head_dim, block_size, compensation, rounding
):
    q, k, v = inputs(tokens, head_dim, dtype)
    k[..., :4] += 20
    v[..., :4] += 4
    mask = random_mask(2, 2, blocks=math.ceil((tokens - exact_tokens) / block_size), device=DEVICE)
    options = {"exact_tokens": exact_tokens, "key_mask": padding("tail" if exact_tokens else None, tokens)}
    if exact_tokens:
        k[1, :, -13:] *= 100  # The padding.
    arguments, wide = (mask, block_size, 16, compensation), (q.double(), k.double(), v.double())
    found = hybrid_attention(q, k, v, *arguments, **options, **rounding, backend="triton")[..., 4:]
    rounded = hybrid_attention(*wide, *arguments, **options, **rounding)[..., 4:]
    exact = single_softmax(*wide, *arguments, **options)[..., 4:]
    assert 1e-3 < error(rounded, exact) < 0.02
    assert error(found, exact) < 1.5 * error(rounded, exact) + torch.finfo(dtype).eps
    assert error(found, rounded) < error(rounded, exact) + torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "case",
    ["plain", "outlier key channels", "outlier value channels", "an outlier value", "large logits", "a sink", "zeros"],
)
def test_8_bits_hold_on_hard_inputs(dtype, case):
    q, k, v = torch.randn(3, 1, 1, 1100, 128, device=DEVICE)
    if case == "outlier key channels":
        k[..., 5], q[..., 5] = 30 * k[..., 5], q[..., 5] / 30
    elif case == "outlier value channels":
        v[..., 5] *= 1000
    elif case == "an outlier value":  # Its key has no weight, and it must not cost the others their precision.
        q[..., 0], k[..., 0], k[..., 700, 0], v[..., 700, :] = 8, 0, -25, 1000
    elif case == "large logits":  # From -400 to 400, with each query's own key far ahead.
        q = k = 6 * k
    elif case == "a sink":  # Its weight is 1,000 times any other's, and its value is nothing.
        q, k = q / 10, k / 10
        q[..., 0], k[..., 0], k[..., 0, 0], v[..., 0, :] = 8, 0, 10, 0
    elif case == "zeros":
        q, k, v[..., 256:512, :] = 0 * q, 0 * k, 0
    q, k, v = (x.to(dtype) for x in (q, k, v))
    mask = torch.ones(9, 9, dtype=torch.bool)
    found = hybrid_attention(q, k, v, mask, 128, 32, precision="8bit", backend="triton")
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    tolerance = 0.12 if case == "a sink" else 0.06  # There the outputs are a sixtieth of the values.
    assert error(found[..., 6:], exact[..., 6:]) < tolerance
    assert error(found, exact) < tolerance


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(("tokens", "exact", "block_size"), [(300, 0, 64), (470, 70, 128)])
def test_a_fixed_masks_correction_is_dense_less_hybrid_at_each_mean_query(dtype, tokens, exact, block_size):
    q, k, v = inputs(tokens, 64, dtype)
    masked, size, key_mask = tokens - exact, block_size // 4, padding("tail", tokens) if exact else None
    mask = random_mask(1, 2, blocks=math.ceil(masked / block_size), device=DEVICE)
    groups = [x.mean(2, keepdim=True).expand_as(x) for x in q[:, :, :masked].double().split(size, 2)]
    means = torch.cat([*groups, q[:, :, masked:]], dim=2)
    terms = [
        single_softmax(x.double(), k.double(), v.double(), kept, block_size, size, "disjoint", exact, key_mask)
        for x, kept in ((q, mask), (means, mask | True), (means, mask))
    ]
    angles = torch.zeros(1, tokens, 32, device=DEVICE)
    given = Projections(*(x.transpose(1, 2) for x in (q, k, v)), angles.cos(), angles.sin(), None, None, 0.0)
    pattern = Pattern(block_size=block_size, group_size=size, compensation="disjoint")
    for backend in ("triton", "torch"):
        tail = key_mask[:, masked:] if exact else None
        found = attend_projections(given, None, BlockMask(pack_bits(mask)), pattern, exact, tail, backend, True)
        assert error(found.transpose(1, 2), terms[0] + terms[1] - terms[2]) < 2 * torch.finfo(dtype).eps
        assert error(found.transpose(1, 2), terms[0]) > 0.02


def test_the_schedule_has_every_row_once_and_starts_a_long_row_early():
    from sparseattn_core.block_sparse.kernels.block_lists import schedule_rows

    counts = torch.ones(3, 41, dtype=torch.int32, device=DEVICE)
    counts[2, 39] = 40
    with mock.patch("sparseattn_core.block_sparse.kernels.block_lists.count_multiprocessors", return_value=1):
        schedule = schedule_rows(counts).tolist()
    assert sorted(schedule) == list(range(120))
    assert schedule[:60] == list(range(60))
    assert schedule.index(119) < 80


def test_paper_groups_may_straddle_blocks():
    check(*inputs(200, 64, torch.float16), random_mask(blocks=4, device=DEVICE), 64, 7, "paper")


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("tokens", "exact_tokens", "padded", "head_dim", "block_size"),
    [(256, 0, None, 64, 64), (333, 0, None, 128, 128), (211, 45, "tail", 64, 64), (111, 0, "scattered", 128, 64)],
)
def test_mass_matches_a_loop_over_tokens(dtype, tokens, exact_tokens, padded, head_dim, block_size):
    q, k, _ = inputs(tokens, head_dim, dtype)
    options = {"exact_tokens": exact_tokens, "key_mask": padding(padded, tokens)}
    found = block_mass(q, k, block_size, **options, backend="triton")
    torch.testing.assert_close(found.cpu(), mass_by_token(q, k, block_size, **options).float())


@needs_gpu
def test_the_kernel_is_the_default_on_cuda_and_gradients_take_the_other_path():
    q, k, v = inputs(4500, 128, torch.bfloat16)
    mask = random_mask(2, blocks=71, device=DEVICE)
    found = hybrid_attention(q, k, v, mask)
    assert torch.equal(found, hybrid_attention(q, k, v, mask, backend="triton"))
    differentiable = hybrid_attention(q.requires_grad_(), k, v, mask)
    assert error(found, differentiable) < 1e-2
    assert torch.autograd.grad(differentiable.sum(), q)[0].isfinite().all()


@needs_gpu
@pytest.mark.parametrize("fault", [None, "raises", "is wrong"])
def test_hoppers_kernel_is_used_only_if_it_compiles_and_agrees_with_the_general_one(monkeypatch, fault):
    from sparseattn_core.block_sparse.kernels import attention, hopper, tiles

    if not tiles.is_hopper(DEVICE):
        pytest.skip("needs a Hopper GPU")
    launch, launches = hopper.first_pass, []

    def faulty(tensors, *arguments, **constants):
        launches.append(tensors[0].shape[2])
        if fault == "raises":
            raise AttributeError("renamed")
        launch((*tensors[:2], tensors[2] * (1.2 if fault else 1), *tensors[3:]), *arguments, **constants)

    monkeypatch.setattr(hopper, "first_pass", faulty)
    attention.hopper_kernel_works.cache_clear()
    with pytest.warns(UserWarning, match="general kernel") if fault else nullcontext():
        for _ in range(2):
            check(*inputs(333, 128, torch.bfloat16), random_mask(blocks=3, device=DEVICE), 128, 32, "disjoint")
    attention.hopper_kernel_works.cache_clear()
    assert launches == [700] + [333, 333] * (fault is None)
