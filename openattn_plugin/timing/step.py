"""One layer's whole decode step against dense attention: the append, the index's upkeep, and every stage."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from openattn_plugin.layer import OpenAttentionLayer
from openattn_plugin.ops.index import SPARE_STEPS
from openattn_plugin.ops.searches import mean_shares
from openattn_plugin.ops.usage import Heads, new_usage
from openattn_plugin.timing.workload import HEAD_SIZE, HEADS, KV_HEADS, STEPS, Workload
from sparseattn_core.devices import median_seconds, require_close, timed

_SCALE = HEAD_SIZE**-0.5


@dataclass(frozen=True)
class StepTiming:
    preset: str
    batch: int
    tokens: int
    layers: int
    backend: str
    rows_read: float
    bytes_read: float
    cluster_rows: tuple[int, int, int]  # The smallest, the median and the largest.
    relative_error: float  # Of the last step, against the PyTorch path on the same index.
    microseconds: dict[str, float]  # "ours" includes a step's share of making room in the index.
    speed_up: float  # Over the fastest dense one.


def graphed(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`work` as a CUDA graph. It runs once before it is captured."""
    work()
    if device.type != "cuda":
        return work
    with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _dense(q: Tensor, layers: list[OpenAttentionLayer], tokens: int, backend: SDPBackend, is_packed: bool) -> Tensor:
    """Packed, the query heads of a group are the tokens of one head, so that they surely share their reads."""
    q = q.view(len(q), KV_HEADS, -1, HEAD_SIZE) if is_packed else q
    with sdpa_kernel(backend):
        for layer in layers:
            k, v = layer.storage.keys[:, :, :tokens], layer.storage.values[:, :, :tokens]
            out = F.scaled_dot_product_attention(q, k, v, enable_gqa=not is_packed)
    return out


def _count_layers(layer: OpenAttentionLayer) -> int:
    """The model's 32, or as many as fit in half of the free memory."""
    if layer.device.type != "cuda":
        return 1
    torch.cuda.empty_cache()
    return min(1 + torch.cuda.mem_get_info(layer.device)[0] // (5 * layer.storage.keys.nbytes), 32)


@torch.no_grad()
def time_step(workload: Workload) -> StepTiming:
    device, context, first = workload.device, workload.context, workload.prefilled_layer()
    q, k, v = workload.inputs(0)
    usage = new_usage(q)

    def sparse_step(layer: OpenAttentionLayer) -> Tensor:
        layer.update(k, v)
        return layer.decode(q[:, :, 0], _SCALE, context, usage)

    sparse_step(first)
    count = _count_layers(first)
    layers = [first, *(copy.deepcopy(first) for _ in range(count - 1))]
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if device.type == "cuda" else {}
    backends["flash"] = SDPBackend.FLASH_ATTENTION
    dense = {
        name + ", packed" * is_packed: graphed(partial(_dense, q, layers, workload.tokens, backend, is_packed), device)
        for name, backend in backends.items()
        for is_packed in (False, True)
    }
    ours = graphed(lambda: [sparse_step(layer) for layer in layers][-1], device)
    usage.zero_()

    steps, outputs = iter(range(2, STEPS)), []

    def next_token() -> None:
        for buffer, new in zip((q, k, v), workload.inputs(next(steps)), strict=True):
            buffer.copy_(new)

    contenders = {**dense, "ours": lambda: outputs.append(ours())}
    seconds = median_seconds(contenders, device, rounds=STEPS - 3, before_round=next_token)

    last = layers[-1]
    index, rows = last.indexed(context)
    storage = rows.storage
    storage.length = index.length = int(storage.device_length)  # Replays move only the device's length on.
    expected = index.attend(q[:, :, 0], _SCALE, rows, new_usage(q), context.plan.settings, "torch")
    error = require_close(outputs[-1], expected, "The decode step")
    heads = Heads(HEADS // KV_HEADS, HEAD_SIZE, k.element_size())
    rows_read, bytes_read = mean_shares(usage, len(outputs) * count, heads, context.plan.settings)

    make_room = partial(index.make_room, storage.capacity, context.plan.layouts, context.real_rows, context.backend)
    microseconds = {name: 1e6 * time / count for name, time in seconds.items()}
    microseconds["ours"] += 1e6 * min(timed(make_room, device)[1] for _ in range(3)) / SPARE_STEPS
    return StepTiming(
        preset=context.plan.settings.preset,
        batch=workload.batch,
        tokens=workload.tokens,
        layers=count,
        backend=context.backend,
        rows_read=rows_read,
        bytes_read=bytes_read,
        cluster_rows=(int(index.counts.min()), int(index.counts.median()), int(index.counts.max())),
        relative_error=error,
        microseconds=microseconds,
        speed_up=min(microseconds[name] for name in dense) / microseconds["ours"],
    )
