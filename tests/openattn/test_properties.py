"""Any sequence of cache operations leaves what a new cache of the same tokens would hold."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import openattn_plugin as openattn
from tests.openattn.synthetic import Decoder, assert_index_is_true_to_its_rows
from tests.openattn.tiny import llama, tokens, with_cache
from tests.openattn.two_level_reference import assert_pages_are_true_to_their_rows

_SEEDED = settings(max_examples=25, derandomize=True, database=None, deadline=None)
_OPERATIONS = st.one_of(
    st.tuples(st.just("read"), st.sampled_from([1, 1, 1, 7, 140, 600])),
    st.tuples(st.just("crop"), st.integers(1, 150)),
    st.tuples(st.just("select"), st.lists(st.integers(0, 5), min_size=1, max_size=3)),
    st.tuples(st.just("copy"), st.none()),
)


@_SEEDED
@given(st.lists(_OPERATIONS, max_size=10), st.sampled_from(["default", "paper"]), st.integers(0, 199))
def test_after_any_operations_the_rows_are_stock_and_the_index_has_each_once(operations, preset, padding):
    torch.manual_seed(0)
    model, cache = (
        llama(layers=1).double(),
        openattn.OpenAttentionCache(),
    )  # One layer's rows don't depend on attention.
    text, mask = torch.empty(2, 0, dtype=torch.int64), torch.empty(2, 0, dtype=torch.bool)
    with openattn.apply(model, budget=0.2, preset=preset):
        for name, argument in [("read", 200), ("read", 1), *operations, ("read", 1), ("read", 1)]:
            if name == "read":
                new, valid_mask = tokens(argument, len(text)), torch.ones(len(text), argument, dtype=torch.bool)
                valid_mask[-1, : 0 if text.shape[1] else padding] = False
                text, mask = torch.cat([text, new], dim=1), torch.cat([mask, valid_mask], dim=1)
                assert model(new, mask, **with_cache(model, cache)).logits[valid_mask].isfinite().all()
            elif name == "crop" and argument < text.shape[1]:
                cache.crop(-argument)
                text, mask = text[:, :-argument], mask[:, :-argument]
            elif name == "select":
                cache.batch_select_indices(chosen := torch.tensor(argument) % len(text))
                text, mask = text[chosen], mask[chosen]
            elif name == "copy":
                cache = copy.deepcopy(cache)
        with openattn.apply(model, budget=1.0):
            model(text, mask, **with_cache(model, new_cache := openattn.OpenAttentionCache()))

    (layer,), (expected,) = cache.layers, new_cache.layers
    assert torch.equal(cache.token_ids, text)
    torch.testing.assert_close((layer.keys, layer.values), (expected.keys, expected.values))
    clusters = cache.kv.layers[0].clusters
    if (index := clusters.index) is not None and index.seq_lens[0] == text.shape[1]:
        for sequence, layout in enumerate(clusters.fit.layouts):
            members = max(int(mask[sequence, : -layout.recent].sum()) - layout.sink, 0)
            assert (index.counts[sequence].sum(-1) == members).all()


@_SEEDED
@given(
    st.integers(160, 400),
    st.integers(1, 3),
    st.integers(1, 4),
    st.floats(0, 0.4),
    st.sampled_from(["default", "paper"]),
)
def test_at_any_shape_and_padding_the_index_is_true_to_its_rows(prompt, kv_heads, group, padding, preset):
    torch.manual_seed(0)
    valid_mask = torch.rand(2, prompt + 12) >= torch.tensor([[0], [padding]])
    valid_mask[:, prompt - 9 :] = True
    decoder = Decoder.random(
        prompt + 12, prompt, 0.25, kv_heads=kv_heads, group=group, valid_mask=valid_mask, preset=preset
    )
    for _ in range(12):
        assert decoder.step().isfinite().all()
    (assert_index_is_true_to_its_rows if preset == "paper" else assert_pages_are_true_to_their_rows)(decoder)
