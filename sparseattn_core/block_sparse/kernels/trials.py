"""Timing the attention kernels on the card at hand."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.cache import get_cache_manager

from sparseattn_core.block_sparse.kernels.attention import hybrid_attention_triton
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.block_sparse.kernels.operands import Operands
from sparseattn_core.block_sparse.kernels.pooling import pool
from sparseattn_core.block_sparse.kernels.quantisation import quantise_all
from sparseattn_core.jit import rehearse

_HEADS, _TOKENS, _ROUNDS = 2, 32768, 4  # Some milliseconds of work, in 100 MB.
_REVISION = 1  # Raise it when the kernels' speeds change, so that stored timings are taken again.
_FILE = "gain_of_8_bits.txt"


def _milliseconds(work: Callable[[], object]) -> float:
    """The first call keeps the GPU busy while the second is launched, so that the host's time doesn't count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def gain_of_8_bits(device: torch.device, *variant: Any) -> float:
    """`_time_gain`, kept in Triton's cache, so that a timing's noise can't change a seed's result between processes."""
    key = repr((_REVISION, triton.__version__, torch.cuda.get_device_name(device), *variant))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if cache.get_file(_FILE) is None:
        cache.put(str(_time_gain(device, *variant)), _FILE, binary=False)
    return float(Path(cache.get_file(_FILE)).read_text())


@torch.no_grad()
def _time_gain(device: torch.device, dtype: torch.dtype, head_dim: int, block_size: int, rounds_values: bool) -> float:
    """The time in 16 bits over that in 8, on the variant of the kernels that run-time selection compiles anyway."""
    blocks, group_size, noise = _TOKENS // block_size, block_size // GROUPS_IN_BLOCK, torch.Generator(device)
    with torch.cuda.device(device):
        tokens = Operands(*torch.randn(3, 1, _HEADS, _TOKENS, head_dim, generator=noise, device=device, dtype=dtype))
        places = torch.arange(_TOKENS, dtype=torch.int32, device=device)
        bits = torch.full((1, _HEADS, blocks, blocks // 8), 0b01111111, dtype=torch.uint8, device=device)
        mask = bits, places.new_zeros(_HEADS, blocks), None

        def make_contenders() -> list[Callable[[], object]]:
            groups = pool(tokens.k, tokens.v, None, _TOKENS, group_size)
            return [
                functools.partial(
                    hybrid_attention_triton, *operands, mask, 0, None, places, groups.means.k,
                    block_size=block_size, group_size=group_size, compensation="disjoint",
                )
                for operands in ((tokens, groups), quantise_all(tokens, groups, None, rounds_values))
            ]  # fmt: skip

        rehearse(lambda: [work() for work in make_contenders()])
        contenders = make_contenders()
        wide, narrow = map(min, zip(*([_milliseconds(x) for x in contenders] for _ in range(_ROUNDS)), strict=True))
    return wide / narrow
