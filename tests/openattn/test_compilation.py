from dataclasses import replace
from unittest import mock

import pytest
import torch

from openattn_plugin.cluster_index.two_level.pages import page_records
from openattn_plugin.prefill.selection import score_blocks
from tests.ahead_of_time import CAPABILITIES, SHARED_BYTES, compiled_kernels, kernels_defined_in
from tests.openattn.synthetic import Decoder
from tests.openattn.test_slots import paged

pytest.importorskip("triton")


def launch_all(capability):
    from openattn_plugin.kernels import dense, kmeans
    from openattn_plugin.kernels.flat import join
    from openattn_plugin.kernels.two_level import building

    size = 256 if capability in (100, 120) else 128  # The second has the least shared memory.

    def stepped(length, budget, **options):
        shape = {"batch": 1, "kv_heads": 1, "group": 4, "size": size, "to": [torch.bfloat16]}
        (decoder := Decoder.random(length + 1, length, budget, **shape, **options)).step()
        kv, batch = decoder.state
        return decoder, decoder.index, kv, replace(batch, backend="triton"), [decoder.k[:, :, 0].contiguous()] * 2

    decoder, index, kv, batch, new_token = stepped(2600, 0.99)
    kmeans.assign_triton(torch.empty(4, 2600, 16), decoder.codebook.centroids[0])
    kmeans.cluster_sums_triton(kv, index.members, index.starts, index.counts)
    join.move_members_triton(index.members, index.starts, index.counts, index.starts, 4000)
    index.launch_step(decoder.query, new_token, decoder.scale, kv, batch, decoder.usage)

    decoder, index, kv, batch, new_token = stepped(26_000, 0.1, preset="default", lloyd_rounds=0)  # The most clusters.
    q, scale, known, slots = decoder.query, decoder.scale, decoder.codebook, torch.zeros(1, dtype=torch.int32)
    building.fit_centres_triton(kv, torch.arange(999), known.centres[0], known.weights[0], known.directions[0], 1)
    records, centres = page_records(index.counts, index.num_pages)[0], index.summaries[:, :, 0].contiguous()
    building.encode_pages_triton(kv, index.positions, records, centres, known.weights)
    index.catch_up(kv, batch, [1])
    index.launch_step(q, new_token, scale, kv, batch, decoder.usage)
    dense.dense_step_triton(
        q, new_token, scale, kv, batch.seq_lens, batch.valid_mask, window=512 if size == 256 else None
    )
    with mock.patch("sparseattn_core.block_sparse.kernels.tiles._capability", return_value=divmod(capability, 10)):
        score_blocks(decoder.q[0, :, :999, :128], decoder.k[0, :, :999, :128], scale, "triton")
    with mock.patch("openattn_plugin.kernels.two_level.step._FEW_HEADS", 0):
        index.attend(q, scale, paged(decoder.k[:, :, :64], decoder.v[:, :, :64]), batch, decoder.usage, slots)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_kernels_compile_fit_shared_memory_and_wait_if_they_start_early(capability):
    kernels = compiled_kernels("tests.openattn.test_compilation", capability)
    assert {kernel.name for kernel in kernels} == kernels_defined_in("openattn_plugin")
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[capability], kernel
        assert kernel.waits_for_previous or not kernel.starts_early, kernel
        if kernel.name in ("summaries_kernel", "open_kernel", "scan_pages_kernel", "read_kernel", "_dense_kernel"):
            assert (kernel.products is not None, kernel.waits_for_previous) == (True, capability >= 90), kernel
