"""What one layer's index costs, in time against that layer's prefill and in memory against its keys and values."""

from dataclasses import dataclass

import torch

from openattn_plugin.cli.timing.model import random_llama
from openattn_plugin.cli.timing.workload import HEAD_DIM, Workload
from openattn_plugin.cluster_index.layer import LayerIndex
from openattn_plugin.cluster_index.usage import new_usage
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
    layer.append(k, v)
    model = random_llama(workload.device, q.dtype, num_hidden_layers=1, vocab_size=8).model
    hidden = q.new_empty(1, workload.tokens, model.config.hidden_size).normal_()
    positions = workload.positions[None, : workload.tokens]
    rope = model.rotary_emb(hidden, positions)

    def build() -> None:
        layer.clusters = LayerIndex()
        layer.record_queries(workload.prompt()[0])
        layer.decode(q[:, :, 0], HEAD_DIM**-0.5, new_usage(q))

    contenders = {"prefill": lambda: model.layers[0](hidden, position_embeddings=rope), "build": build}
    seconds = median_seconds(contenders, workload.device, rounds=3)
    index = layer.prepared_index(layer.batch(layer.length))
    records = layer.queries, index.codebook, index
    index_bytes = sum(tensor.untyped_storage().nbytes() for record in records for tensor in record.tensors().values())
    return BuildTiming(
        preset=workload.settings.preset,
        tokens=workload.tokens,
        backend=workload.backend,
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        time_share=seconds["build"] / seconds["prefill"],
        memory_share=index_bytes / sum(x.nbytes for x in layer.storage.read(0, layer.length)),
    )
