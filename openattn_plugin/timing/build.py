"""What one layer's index costs, in time against that layer's prefill and in memory against its rows."""

from dataclasses import dataclass

import torch

from openattn_plugin.ops.usage import new_usage
from openattn_plugin.timing.model import random_llama
from openattn_plugin.timing.workload import HEAD_SIZE, Workload
from sparseattn_core.devices import median_seconds


@dataclass(frozen=True)
class BuildTiming:
    preset: str
    tokens: int
    backend: str
    milliseconds: dict[str, float]
    time_share: float
    memory_share: float


@torch.no_grad()
def time_build(workload: Workload) -> BuildTiming:
    """The prefill is a stock layer's, with random weights. The build runs from the queries to a first output."""
    layer, (q, k, v) = workload.prefilled_layer(), workload.inputs(0)
    layer.update(k, v)
    model = random_llama(workload.device, q.dtype, num_hidden_layers=1, vocab_size=8).model
    hidden = q.new_empty(1, workload.tokens, model.config.hidden_size).normal_()
    positions = workload.positions[None, : workload.tokens]
    rotary = model.rotary_emb(hidden, positions)

    def build() -> None:
        layer.has_queries, layer.codebook = False, None
        workload.observe(layer)
        layer.decode(q[:, :, 0], HEAD_SIZE**-0.5, workload.context, new_usage(q))

    contenders = {"prefill": lambda: model.layers[0](hidden, position_embeddings=rotary), "build": build}
    seconds = median_seconds(contenders, workload.device, rounds=3)
    records = [record for record in (layer.queries, layer.codebook, layer.index) if record]
    index_bytes = sum(tensor.untyped_storage().nbytes() for record in records for tensor in record.tensors().values())
    return BuildTiming(
        preset=workload.context.plan.settings.preset,
        tokens=workload.tokens,
        backend=workload.context.backend,
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        time_share=seconds["build"] / seconds["prefill"],
        memory_share=index_bytes / sum(rows.nbytes for rows in layer.storage.in_use()),
    )
