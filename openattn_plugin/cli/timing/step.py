"""One layer's whole decode step against dense attention: the append, the index's upkeep, and every stage."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from openattn_plugin.cli.timing.layer import SingleLayer
from openattn_plugin.cli.timing.workload import HEAD_DIM, HEADS, KV_HEADS, STEPS, Workload
from openattn_plugin.cluster_index.searches import mean_shares
from openattn_plugin.cluster_index.usage import HeadShape, new_usage
from sparseattn_core.devices import median_seconds, require_close, timed

_SCALE = HEAD_DIM**-0.5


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


def _dense(q: Tensor, layers: list[SingleLayer], tokens: int, backend: SDPBackend, is_packed: bool) -> Tensor:
    """Packed, the query heads of a group are the tokens of one head, so that they surely share their reads."""
    q = q.view(len(q), KV_HEADS, -1, HEAD_DIM) if is_packed else q
    with sdpa_kernel(backend):
        for layer in layers:
            k, v = layer.storage.read(0, tokens)
            out = F.scaled_dot_product_attention(q, k, v, enable_gqa=not is_packed)
    return out


def _count_layers(keys: Tensor) -> int:
    """The model's 32, or as many as fit in half of the free memory."""
    if not keys.is_cuda:
        return 1
    torch.cuda.empty_cache()
    return min(1 + torch.cuda.mem_get_info(keys.device)[0] // (5 * keys.nbytes), 32)


def _launched(layers: list[SingleLayer], inputs: tuple[Tensor, ...], usage: Tensor | None) -> Callable[[], Tensor]:
    """What a replayed step of `generate()` launches, which is dense if there is no `usage`. Each call adds a token."""
    from openattn_plugin.kernels.dense import dense_step_triton

    (q, k, v), batch = (x[:, :, 0] for x in inputs), layers[0].batch(layers[0].length)

    def step() -> Tensor:
        batch.seq_lens.add_(1)
        for layer in layers:
            if usage is None:
                out = dense_step_triton(q, (k, v), _SCALE, layer.storage.view, batch.seq_lens, batch.valid_mask)
            else:
                assert layer.clusters.index is not None
                out = layer.clusters.index.launch_step(q, (k, v), _SCALE, layer.storage.view, batch, usage)
        return out

    return step


@torch.no_grad()
def time_step(workload: Workload) -> StepTiming:
    device, first, has_kernels = workload.device, workload.prefilled_layer(), workload.backend == "triton"
    q, k, v = inputs = workload.inputs(0)
    usage = new_usage(q)

    def eager_step(layer: SingleLayer, usage: Tensor) -> Tensor:
        layer.append(k, v)
        return layer.decode(q[:, :, 0], _SCALE, usage)

    first.prepared_index(first.batch(first.length + 1))
    count = _count_layers(first.storage.view.keys)
    layers = [first, *(copy.deepcopy(first) for _ in range(count - 1))]
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if device.type == "cuda" else {}
    backends["flash"] = SDPBackend.FLASH_ATTENTION
    dense = {
        name + ", packed" * is_packed: graphed(partial(_dense, q, layers, workload.tokens, backend, is_packed), device)
        for name, backend in backends.items()
        for is_packed in (False, True)
    }
    if has_kernels:
        dense["our dense"] = graphed(_launched(layers, inputs, None), device)
        ours = graphed(_launched(layers, inputs, usage), device)
    else:
        ours = lambda: [eager_step(layer, usage) for layer in layers][-1]  # noqa: E731
        ours()
    usage.zero_()
    steps = iter(range(1, STEPS))

    def next_token() -> None:
        for buffer, new in zip((q, k, v), workload.inputs(next(steps)), strict=True):
            buffer.copy_(new)

    seconds = median_seconds({**dense, "ours": ours}, device, rounds=STEPS - 3, before_round=next_token)
    heads = HeadShape(HEADS // KV_HEADS, HEAD_DIM, k.element_size())
    rows_read, bytes_read = mean_shares(usage, (STEPS - 2) * count, heads, workload.settings)

    next_token()
    reference = copy.deepcopy(layers[-1])
    while reference.length < workload.tokens + STEPS - 1:  # The host has not counted the graph's steps.
        reference.length += 1
        reference.clusters.count_launched_step((reference.length + 1,) * workload.batch)
    reference.backend = "torch"
    expected = eager_step(reference, new_usage(q))
    error = require_close(ours(), expected, "The decode step")
    if has_kernels:
        expected = _dense(q, [reference], reference.length, SDPBackend.FLASH_ATTENTION, False)
        require_close(dense["our dense"](), expected[:, :, 0], "The dense step")

    reference.backend = workload.backend
    index = reference.prepared_index(batch := reference.batch(reference.length))
    make_room = partial(index.make_room, reference.storage.view, batch)
    microseconds = {name: 1e6 * time / count for name, time in seconds.items()}
    microseconds["ours"] += 1e6 * min(timed(make_room, device)[1] for _ in range(3)) / index.spare_steps
    fastest, megabytes = min(microseconds[name] for name in dense), 2 * workload.k.nbytes / 1e6
    return StepTiming(
        preset=workload.settings.preset,
        batch=workload.batch,
        tokens=workload.tokens,
        layers=count,
        backend=workload.backend,
        rows_read=rows_read,
        bytes_read=bytes_read,
        cluster_rows=(int(index.counts.min()), int(index.counts.median()), int(index.counts.max())),
        relative_error=error,
        microseconds=microseconds,
        speed_up=fastest / microseconds["ours"],
        terabytes_a_second={"ours": bytes_read * megabytes / microseconds["ours"], "dense": megabytes / fastest},
    )
