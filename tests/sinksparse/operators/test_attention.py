import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sinksparse_plugin import block_mass, hybrid_attention
from tests.sinksparse.reference import branch_logits, random_mask, single_softmax
from tests.support import error

COMPENSATIONS = ["paper", "disjoint", "none"]


def inputs(tokens, batch=2, heads=3, head_dim=8):
    return [torch.randn(batch, heads, tokens, head_dim, dtype=torch.float64, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("compensation", COMPENSATIONS)
@pytest.mark.parametrize(
    ("tokens", "exact_tokens", "padded"),
    [(64, 0, False), (111, 0, False), (63, 0, True), (111, 21, True), (1, 0, False)],
)
def test_outputs_and_gradients_are_those_of_one_softmax(compensation, tokens, exact_tokens, padded):
    q, k, v = inputs(tokens)
    mask = random_mask(2, 3, blocks=math.ceil((tokens - exact_tokens) / 16))
    key_mask = None
    if padded:
        key_mask = torch.rand(2, tokens) < 0.7
        key_mask[0, 4:8] = False  # A whole group.
    arguments, options = (q, k, v, mask, 16, 4, compensation), {"exact_tokens": exact_tokens, "key_mask": key_mask}
    found, expected = hybrid_attention(*arguments, **options), single_softmax(*arguments, **options)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), upstream) for out in (found, expected)))


def test_paper_groups_may_straddle_blocks():
    arguments = *inputs(50), random_mask(3, blocks=4), 16, 7, "paper"
    torch.testing.assert_close(hybrid_attention(*arguments), single_softmax(*arguments))


def test_only_the_papers_own_merge_of_the_two_branches_agrees():
    arguments = *inputs(96), random_mask(3, blocks=6), 16, 4, "paper"
    kept, pooled, _, pooled_v = branch_logits(*arguments)
    gap = (kept.logsumexp(-1) - pooled.logsumexp(-1))[..., None]

    def error_with(alpha):
        merged = alpha * (kept.softmax(-1) @ arguments[2]) + (1 - alpha) * (pooled.softmax(-1) @ pooled_v)
        return error(merged, hybrid_attention(*arguments))

    assert error_with(torch.sigmoid(gap - math.log(4))) < 1e-12
    assert error_with(0.5) > 0.1
    assert error_with(torch.sigmoid(gap)) > 0.1


@pytest.mark.parametrize(("compensation", "group_size"), [("paper", 1), ("disjoint", 8), ("none", 8)])
@pytest.mark.parametrize("exact_tokens", [0, 9])
def test_a_full_mask_is_dense_attention(compensation, group_size, exact_tokens):
    q, k, v = inputs(75 + exact_tokens)
    mask = torch.ones(5, 5, dtype=torch.bool)
    found = hybrid_attention(q, k, v, mask, 16, group_size, compensation, exact_tokens=exact_tokens)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v))


def test_the_default_pools_only_what_was_left_out():
    arguments = *inputs(200), random_mask(blocks=4)
    torch.testing.assert_close(hybrid_attention(*arguments), single_softmax(*arguments, 64, 16, "disjoint"))


def test_float16_is_right_with_activations_in_the_thousands():
    q, k, v = (x.detach().mul(scale).half() for x, scale in zip(inputs(256), (1 / 3000, 3000, 9000), strict=True))
    k, v, mask = k.abs(), v.abs(), random_mask(blocks=4)  # A group's sum overflows float16.
    exact = single_softmax(q.double(), k.double(), v.double(), mask, 64, 16, "disjoint")
    torch.testing.assert_close(hybrid_attention(q, k, v, mask).double(), exact, rtol=5e-3, atol=0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x)), 0)
        return result


def test_no_tokens_by_tokens_matrix_is_held_or_saved():
    tokens, saved = 8192, []
    q, k, v = (torch.randn(1, 1, tokens, 16, requires_grad=True) for _ in range(3))
    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            out = hybrid_attention(q, k, v, random_mask(blocks=128))
        out.sum().backward()
        block_mass(q, k)
    assert largest.elements < tokens**2 / 16
    assert sum(saved) < tokens * 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": torch.zeros(2, 2, dtype=torch.bool)}, "row with nothing kept"),
        ({"mask": torch.ones(3, 3, dtype=torch.bool)}, r"broadcast to \[2, 3, 2, 2\]"),
        ({"mask": torch.ones(5, 2, 2, dtype=torch.bool)}, "broadcast"),
        ({"mask": torch.ones(2, 2)}, "must be bool"),
        ({"k": torch.zeros(2, 3, 99, 8, dtype=torch.float64)}, "must be like q"),
        ({"block_size": 0}, "block_size"),
        ({"group_size": 24}, "must divide"),
        ({"compensation": "half"}, "compensation"),
        ({"exact_tokens": 100}, "exact_tokens"),
        ({"key_mask": torch.ones(2, 100)}, "key_mask"),
        ({"backend": "cuda"}, "backend must be"),
        ({"backend": "triton"}, "can't run"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = dict(zip("qkv", inputs(100), strict=True), mask=torch.ones(2, 2, dtype=torch.bool))
    with pytest.raises(ValueError, match=message):
        hybrid_attention(**arguments | change)
