import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinksparse_plugin as sinksparse
from tests.sinksparse.reference import random_mask, single_softmax
from tests.sinksparse.tiny import Wan, ZImage
from tests.support import error

_SEEDED = settings(max_examples=30, derandomize=True, database=None, deadline=None)


@_SEEDED
@given(
    masked=st.integers(1, 150),
    exact=st.integers(0, 40),
    groups=st.sampled_from([(8, 8), (16, 4), (24, 3), (64, 16)]),
    compensation=st.sampled_from(["paper", "disjoint", "none"]),
    padding=st.floats(0, 0.5),
)
def test_the_operator_is_one_softmax_at_any_length_and_padding(masked, exact, groups, compensation, padding):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, masked + exact, 8, dtype=torch.float64)
    mask, key_mask = random_mask(2, 2, blocks=math.ceil(masked / groups[0])), torch.rand(2, masked + exact) >= padding
    key_mask[:, :: groups[0]] = True
    arguments, options = (q, k, v, mask, *groups, compensation), {"exact_tokens": exact, "key_mask": key_mask}
    torch.testing.assert_close(
        sinksparse.hybrid_attention(*arguments, **options), single_softmax(*arguments, **options)
    )


@_SEEDED
@given(st.sampled_from([Wan, ZImage]), st.integers(1, 13), st.integers(1, 13), st.sampled_from([8, 16, 64]))
def test_at_any_grid_groups_of_one_token_give_the_stock_output(family, rows, columns, block_size):
    torch.manual_seed(0)
    model = family.model(layers=1)
    with sinksparse.Calibration(model, block_size=block_size, group_size=1) as calibration:
        stock = family.call(model, rows, columns)
    with sinksparse.apply(model, calibration.masks(density=0.3)) as run:
        assert error(family.call(model, rows, columns), stock) < 1e-5
    assert run.report().dense_calls == 0
