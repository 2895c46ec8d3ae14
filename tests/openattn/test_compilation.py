from unittest import mock

import pytest
import torch

from openattn_plugin.ops.two_level.pages import page_records
from tests.ahead_of_time import SHARED_BYTES, shared_bytes_by_kernel
from tests.openattn.synthetic import Decoder

pytest.importorskip("triton")


def launch_all(capability):
    from openattn_plugin.kernels import clustering, dense
    from openattn_plugin.kernels.flat import join, step
    from openattn_plugin.kernels.two_level import building
    from openattn_plugin.kernels.two_level.join import join_triton
    from openattn_plugin.kernels.two_level.step import step_triton

    decoder = Decoder.random(2601, 2600, 0.99, batch=1, kv_heads=1, group=4, size=128, to=[torch.bfloat16])
    decoder.step()
    layer, index = decoder.layer, decoder.layer.index
    state = layer.storage, decoder.is_real, layer.codebook, index
    clustering.assign_triton(torch.empty(4, 2600, 16), layer.codebook.centroids[0])
    clustering.cluster_sums_triton(layer.storage.keys, layer.storage.values, index.members, index.starts, index.counts)
    join.join_triton(*state, lag=0)
    join.move_members_triton(index, index.starts, 4000)
    step.step_triton(decoder.query, decoder.scale, *state, decoder.usage, proxies=True)

    options = {"preset": "default", "lloyd_rounds": 0}  # At this length it has the most clusters.
    decoder = Decoder.random(
        26_001, 26_000, 0.1, batch=1, kv_heads=1, group=4, size=128, to=[torch.bfloat16], **options
    )
    decoder.step()
    layer, index, q = decoder.layer, decoder.layer.index, decoder.query
    keys, row, known = layer.storage.keys, decoder.k[:, :, 0].contiguous(), layer.codebook
    building.fit_centres_triton(keys[0], torch.arange(999), known.centres[0], known.weights[0], known.directions[0], 1)
    records, centres = page_records(index.counts, index.pool)[0], index.summaries[:, :, 0].contiguous()
    building.encode_pages_triton(keys, index.positions, records, centres, known.weights)
    join_triton(decoder.rows, index, lag=0)
    step_triton(q, decoder.scale, decoder.rows, index, decoder.usage, decoder.settings, (row, row))
    with mock.patch("openattn_plugin.kernels.two_level.step._FEW_HEADS", 0):
        step_triton(q, decoder.scale, decoder.rows, index, decoder.usage, decoder.settings)
    dense.dense_step_triton(q, row, row, decoder.scale, layer.storage, decoder.is_real)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_and_fit_shared_memory(capability):
    shared = shared_bytes_by_kernel("tests.openattn.test_compilation", capability)
    assert len(shared) == 26
    assert max(shared.values()) <= SHARED_BYTES[capability]
