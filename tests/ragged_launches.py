"""Every kernel on a GPU, at sizes that no tile divides, for compute-sanitizer to watch: `make sanitize`."""

import itertools

import torch
import triton

from openattn_plugin.kernels.dense import dense_step_triton
from sinksparse_plugin.attention.layer import attend_projections
from sinksparse_plugin.attention.padding import padding_of
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.calibration.error import block_error, sample_queries
from sinksparse_plugin.calibration.mass import block_mass
from sinksparse_plugin.selection.attention import attend_selected, selection_pattern
from sinksparse_plugin.settings import Settings
from sparseattn_core.block_sparse.attention import attend
from sparseattn_core.block_sparse.bits import pack_bits
from sparseattn_core.block_sparse.block_mask import BlockMask
from tests.ahead_of_time import kernels_defined_in
from tests.openattn.synthetic import Decoder
from tests.support import DEVICE

_DIFFUSION = [
    (torch.bfloat16, 128, {"precision": "16bit"}),
    (torch.bfloat16, 128, {"precision": "8bit"}),
    (torch.bfloat16, 64, {"preset": "paper"}),
    (torch.float16, 64, {"block_size": 64, "int8_qk": True}),
]


def launch_sinksparse():
    for (dtype, size, method), (masked, exact) in itertools.product(_DIFFUSION, [(1, 3), (333, 37), (1153, 131)]):
        settings, tokens = Settings.from_preset(**method), masked + exact
        q, k, v = (torch.randn(2, tokens, 3, size).to(DEVICE, dtype) for _ in range(3))
        k[:, masked // 2] *= 100  # So that some tiles are repaired.
        angles, weight, blocks = (
            torch.rand(1, tokens, size // 2).to(DEVICE),
            torch.ones(size).to(q),
            -(-masked // settings.block_size),
        )
        given, order = (
            Projections(q, k, v, angles.cos(), angles.sin(), weight, weight, 1e-6),
            torch.randperm(tokens).int().to(DEVICE),
        )
        mask = BlockMask(pack_bits((torch.rand(1, 3, blocks, blocks) < 0.5) | torch.eye(blocks).bool()).to(DEVICE))
        valid_mask = (torch.arange(tokens) < torch.tensor([[tokens], [tokens - 2]])).to(DEVICE)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        samples, shares = sample_queries(masked, settings.block_size, 1, DEVICE)
        outlet = torch.eye(size).expand(2, 3, -1, -1).to(DEVICE)
        yield attend_projections(
            given, order, mask, settings, exact, valid_mask[:, masked:], "triton", settings.correction
        )
        yield padding_of((valid_mask[:, None] & valid_mask[..., None])[:, None], 2, tokens).key_mask
        yield attend(q, k, v, mask, settings, exact, valid_mask[:, masked:], "triton")
        yield attend(q, k, v, mask, settings, exact, valid_mask, "triton")
        pattern = selection_pattern(settings.block_size, settings.precision, settings.int8_qk)
        yield attend_selected(q, k, v, 0.3, pattern, exact, valid_mask[:, masked:], "triton")
        yield attend_selected(q[:, :, exact:], k, v, 0.3, pattern, 0, valid_mask, "triton")
        yield block_mass(q, k, settings.block_size, exact_tokens=exact, key_mask=valid_mask, backend="triton")
        yield block_error(q[:, :, samples], k, v, shares.expand(2, -1), outlet, settings, exact, valid_mask, "triton")


def launch_openattn():
    shapes = [(171, 1, 3, 64), (1111, 7, 1, 64), (9001, 1, 7, 128)]
    for preset, (prompt, kv_heads, group, size) in itertools.product(["default", "paper"], shapes):
        valid_mask = torch.arange(prompt + 13) >= torch.tensor([[0], [prompt // 3], [prompt - 1]])
        options = {"backend": "triton", "valid_mask": valid_mask, "preset": preset, "lloyd_rounds": 1}
        decoder = Decoder.random(
            prompt + 13, prompt, 0.1, 3, kv_heads, group, size, (DEVICE, torch.bfloat16), **options
        )
        yield from (decoder.step() for _ in range(11))
        q, *new_token = (x[:, :, -1].contiguous() for x in (decoder.q, decoder.k, decoder.v))
        index, kv = decoder.prepared_index(batch := decoder.batch(decoder.length + 1)), decoder.storage.view
        yield index.launch_step(q, new_token, decoder.scale, kv, batch, decoder.usage)
        yield dense_step_triton(q, new_token, decoder.scale, kv, batch.seq_lens, batch.valid_mask)


if __name__ == "__main__":
    torch.manual_seed(0)
    launched = set()
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: launched.add(launch.get()["name"]))
    assert all(out.isfinite().all() for out in itertools.chain(launch_sinksparse(), launch_openattn()))
    missed = kernels_defined_in("sinksparse_plugin", "openattn_plugin", "sparseattn_core") - launched
    assert missed <= ({"_hopper_attention_kernel"} if torch.cuda.get_device_capability()[0] != 9 else set()), missed
    print(f"{len(launched)} kernels ran.")
