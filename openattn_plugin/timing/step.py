"""One layer's whole decode step against dense attention: the append, the index's upkeep, and every stage."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from openattn_plugin.layer import Context, OpenAttentionLayer
from openattn_plugin.ops.searches import mean_shares
from openattn_plugin.ops.usage import Heads, new_usage
from openattn_plugin.timing.workload import HEAD_SIZE, HEADS, KV_HEADS, STEPS, Workload
from sparseattn_core.devices import median_seconds, require_close, timed

_SCALE = HEAD_SIZE**-0.5
_Row = tuple[Tensor, Tensor, Tensor]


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
    terabytes_a_second: dict[str, float]  # Of ours, and of the fastest dense one.


def graphed(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`work` as a CUDA graph. It runs once before it is captured."""
    work()
    if device.type != "cuda":
        return work
    with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()

    def replay(work: Callable[[], Tensor] = work) -> Tensor:  # The graph points to tensors that only `work` holds.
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


def _our_dense(workload: Workload, layers: list[OpenAttentionLayer], inputs: _Row) -> Callable[[], Tensor]:
    """What a dense step of `generate()` runs. It appends the same rows as the sparse step, at lengths of its own."""
    twins = list(map(copy.copy, layers))
    for twin in twins:
        twin.storage = copy.copy(twin.storage)
        twin.storage.device_length = twin.storage.device_length.clone()
    return lambda: [twin.launch_dense(workload.context.is_real, *inputs, _SCALE) for twin in twins][-1]


@torch.no_grad()
def time_step(workload: Workload) -> StepTiming:
    device, context, first = workload.device, workload.context, workload.prefilled_layer()
    q, k, v = workload.inputs(0)
    usage, inputs, has_kernels = new_usage(q), (q[:, :, 0], k[:, :, 0], v[:, :, 0]), context.backend == "triton"

    def eager_step(layer: OpenAttentionLayer, own: Context, usage: Tensor) -> Tensor:
        layer.update(k, v)
        return layer.decode(inputs[0], _SCALE, own, usage)

    def sparse_step(layer: OpenAttentionLayer) -> Tensor:
        return (
            layer.launch_sparse(context, usage, *inputs, _SCALE) if has_kernels else eager_step(layer, context, usage)
        )

    first.get_ready(context)
    count = _count_layers(first)
    layers = [first, *(copy.deepcopy(first) for _ in range(count - 1))]
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if device.type == "cuda" else {}
    backends["flash"] = SDPBackend.FLASH_ATTENTION
    dense = {
        name + ", packed" * is_packed: graphed(partial(_dense, q, layers, workload.tokens, backend, is_packed), device)
        for name, backend in backends.items()
        for is_packed in (False, True)
    }
    if has_kernels:
        dense["our dense"] = graphed(_our_dense(workload, layers, inputs), device)
    ours = graphed(lambda: [sparse_step(layer) for layer in layers][-1], device)
    usage.zero_()
    steps = iter(range(1, STEPS))

    def next_token() -> None:
        for buffer, new in zip((q, k, v), workload.inputs(next(steps)), strict=True):
            buffer.copy_(new)

    seconds = median_seconds({**dense, "ours": ours}, device, rounds=STEPS - 3, before_round=next_token)
    heads = Heads(HEADS // KV_HEADS, HEAD_SIZE, k.element_size())
    rows_read, bytes_read = mean_shares(usage, (STEPS - 2) * count, heads, context.plan.settings)

    next_token()
    reference = copy.deepcopy(layers[-1])
    while reference.storage.length < int(reference.storage.device_length):  # Replays move only the device's counts on.
        reference.count_step(context)
    expected = eager_step(reference, context._replace(backend="torch"), new_usage(q))
    error = require_close(ours(), expected, "The decode step")
    if has_kernels:
        expected = _dense(q, [reference], reference.storage.length, SDPBackend.FLASH_ATTENTION, False)
        require_close(dense["our dense"](), expected[:, :, 0], "The dense step")

    index, capacity = reference.indexed(context)[0], reference.storage.capacity
    make_room = partial(index.make_room, capacity, context.plan.layouts, context.real_rows, context.backend)
    microseconds = {name: 1e6 * time / count for name, time in seconds.items()}
    microseconds["ours"] += 1e6 * min(timed(make_room, device)[1] for _ in range(3)) / index.spare_steps
    fastest, megabytes = min(microseconds[name] for name in dense), 2 * workload.k.nbytes / 1e6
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
        speed_up=fastest / microseconds["ours"],
        terabytes_a_second={"ours": bytes_read * megabytes / microseconds["ours"], "dense": megabytes / fastest},
    )
