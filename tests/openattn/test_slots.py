"""The default search with a length for each sequence, a batch of some slots only, and keys in scattered blocks."""

import copy

import pytest
import torch

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.layer import LayerIndex
from openattn_plugin.cluster_index.usage import new_usage
from openattn_plugin.kernels.kv_view import KVView
from tests.openattn.synthetic import Decoder
from tests.support import DEVICE, error


def paged(k, v, block_size=16):
    """Equal blocks are stored once, as a shared prefix is, in no particular order."""
    both = torch.stack([k, v], dim=1).unflatten(3, (-1, block_size)).permute(0, 3, 1, 2, 4, 5)
    blocks, table = both.flatten(0, 1).unique(dim=0, return_inverse=True)
    return KVView(blocks[:, 0], blocks[:, 1], table.view(len(k), -1).int())


class Ragged:
    """Sequences with prompts of their own lengths and no padding, beside a decoder for each alone."""

    def __init__(self, prompt_lens, backend, preset="default", is_paged=False):
        to = (DEVICE, torch.half) if backend == "triton" else (torch.double,)
        whole = Decoder.random(512, 1, 0.2, len(prompt_lens), kv_heads=2, size=64, to=to)
        q, k, v = whole.q, whole.k, whole.v
        k[:, :, :64], v[:, :, :64] = k[:1, :, :64].clone(), v[:1, :, :64].clone()
        self.kv, self.valid_mask = paged(k, v) if is_paged else KVView(k, v), whole.valid_mask
        options = {"backend": backend, "preset": preset, "lloyd_rounds": 1}
        self.alone = [Decoder(q[n, None], k[n, None], v[n, None], x, 0.2, **options) for n, x in enumerate(prompt_lens)]
        self.clusters, self.queries = LayerIndex(), self.alone[0].queries.select([0] * len(prompt_lens))
        for slot, decoder in enumerate(self.alone):
            self.queries.put(slot, decoder.queries)

    def step(self, slots):
        """The other sequences stay as long as they were. It gives the output, and the outputs alone."""
        expected = torch.cat([self.alone[slot].step() for slot in slots])
        first, lens = self.alone[0], tuple(decoder.length for decoder in self.alone)
        layouts = tuple(decoder.batch(decoder.length).layouts[0] for decoder in self.alone)
        seq_lens = self.valid_mask.new_tensor(lens, dtype=torch.int32)
        self.batch = DecodeBatch(seq_lens, self.valid_mask, lens, lens, layouts, first.settings, first.backend, 0.0)
        index = self.clusters.prepare(self.kv, self.batch, self.queries, first.rotation)
        q, chosen = torch.cat([self.alone[slot].query for slot in slots]), seq_lens.new_tensor(slots)
        chosen = None if slots == list(range(len(lens))) else chosen
        return index.attend(q, first.scale, self.kv, self.batch, new_usage(q), chosen), expected


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_sequence_is_as_if_alone(backend, is_paged):
    if backend == "triton":
        pytest.importorskip("triton")
    ragged = Ragged([400, 130, 257], backend, is_paged=is_paged)
    for slots in ([0, 1, 2], [2, 0], [1]):
        assert error(*ragged.step(slots)) < (0.01 if backend == "triton" else 1e-9)
    assert not is_paged or len(ragged.kv.keys) == 3 * 32 - 2 * 4


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_only_the_sequence_that_outgrows_its_clusters_is_fitted_again(preset, monkeypatch):
    ragged, fitted = Ragged([400, 90], "torch", preset), []
    ragged.step([0, 1])
    fit_slot = (kind := type(ragged.clusters.fit.codebook))._fit_slot

    def recording_fit(codebook, slot, kv, positions, moments, batch):
        fitted.extend([slot] if len(batch.layouts) == 2 else [])
        fit_slot(codebook, slot, kv, positions, moments, batch)

    monkeypatch.setattr(kind, "_fit_slot", recording_fit)
    for _ in range(60):
        assert error(*ragged.step([0, 1])) < 1e-9
    assert fitted == [1]


def test_a_launched_step_stores_its_token_in_the_right_block_of_the_right_slot():
    pytest.importorskip("triton")
    from openattn_plugin.kernels.dense import dense_step_triton

    ragged, slots = Ragged([130, 257], "triton", is_paged=True), [1]
    expected, _ = ragged.step(slots)
    decoder, batch, chosen = ragged.alone[1], ragged.batch, ragged.batch.seq_lens.new_tensor(slots)
    q, new_token = decoder.query, tuple(x[:, :, 257].contiguous() for x in (decoder.k, decoder.v))
    for is_sparse in (True, False):
        kv, index = copy.deepcopy(ragged.kv), copy.deepcopy(ragged.clusters.index)
        kv.keys[kv.block_table[1, 16], :, 1] = kv.values[kv.block_table[1, 16], :, 1] = torch.nan
        if is_sparse:
            found, _ = index.run_kernels(q, decoder.scale, kv, batch, new_usage(q), slots=chosen, new_token=new_token)
        else:
            found = dense_step_triton(q, new_token, decoder.scale, kv, batch.seq_lens, batch.valid_mask, chosen)
        assert error(found, expected if is_sparse else decoder.dense()) < 2e-3
        assert torch.equal(kv.keys, ragged.kv.keys)
        assert (index.counts - ragged.clusters.index.counts).sum((1, 2)).tolist() == [0, 2 * is_sparse]
