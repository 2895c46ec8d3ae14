"""A saved cache. docs/formats.md describes the format.

It holds no positions, only what was fitted. Labels, codes and member lists are worked out again from that, so nothing
in a file can send a kernel out of bounds.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from openattn_plugin.adapter import Adapter, empty_like_output
from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.layer import OpenAttentionLayer, Plan
from openattn_plugin.ledger import UNKNOWN_TOKEN, Ledger
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.layout import MOST_CLUSTERS, Layout
from openattn_plugin.ops.queries import QueryMemory
from openattn_plugin.ops.searches import SEARCHES
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import lasting, wide
from openattn_plugin.probe import require_same_rows
from sparseattn_core.artifacts import Header, open_artifact, save_artifact
from sparseattn_core.errors import ArtifactError
from sparseattn_core.fingerprint import Fingerprint

_SIZES = ("layers", "heads", "KV heads", "head size")


class IndexHeader(Header):
    kind = "index"
    format_version = 1
    most_gibibytes = 1024
    is_private = True  # Its token ids are the document's text.

    fingerprint: Fingerprint
    model: str
    sequences: PositiveInt
    tokens: PositiveInt
    document_tokens: NonNegativeInt
    prompt_rows: list[NonNegativeInt] | None
    settings: Settings | None  # These two are null if there are no clusters.
    layouts: Annotated[list[Layout], Field(min_length=1)] | None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(values is not None and len(values) != self.sequences for values in (self.prompt_rows, self.layouts)):
            raise ValueError("its header disagrees on the number of sequences")
        if (self.settings is None) != (self.layouts is None):
            raise ValueError("its header has only one of the settings and the layouts")
        counts = [self.document_tokens, *(self.prompt_rows or []), *(n for x in self.layouts or [] for n in x[1:])]
        if not all(0 <= rows <= self.tokens for rows in counts):
            raise ValueError("its header counts more rows than it has, or fewer than none")
        for layout in self.layouts or []:
            if not (0 < layout.millionths <= MILLION and layout.recent and layout.clusters <= MOST_CLUSTERS):
                raise ValueError("a layout is out of range")
        if not all(isinstance(size, int) and size > 0 for size in map(self.fingerprint.architecture.get, _SIZES)):
            raise ValueError("its fingerprint lacks the model's sizes")
        return self


class Contents(NamedTuple):
    fingerprint: Fingerprint
    model: str
    ledger: Ledger
    layers: list[OpenAttentionLayer]
    document_tokens: int
    prompt_rows: list[int] | None


def save_index(path: str | Path, contents: Contents, overwrite: bool) -> None:
    fingerprint, model, ledger, layers, document_tokens, prompt_rows = contents
    plan = layers[0].plan if all(layer.codebook and layer.plan == layers[0].plan for layer in layers) else None
    tensors = {"token_ids": ledger.token_ids[:, : ledger.length], "is_real": ledger.is_real[:, : ledger.length]}
    for n, layer in enumerate(layers):
        own = dict(zip(("keys", "values"), layer.storage.in_use(), strict=True)) | layer.queries.tensors()
        if plan and layer.codebook:
            # Once sequences have been dropped from the batch, there may be more clusters than any of them uses.
            shapes = layer.codebook.shapes(own["keys"], own["question"].shape[1], plan.layouts, plan.settings)
            own |= {name: x[tuple(map(slice, shapes[name]))] for name, x in layer.codebook.tensors().items()}
        tensors |= {f"layers.{n}.{name}": tensor for name, tensor in own.items()}
    header = IndexHeader(
        fingerprint=fingerprint,
        model=model,
        sequences=len(ledger.token_ids),
        tokens=ledger.length,
        document_tokens=document_tokens,
        prompt_rows=prompt_rows,
        settings=plan.settings if plan else None,
        layouts=list(plan.layouts) if plan else None,
    )
    save_artifact(path, header, {name: tensor.detach().cpu() for name, tensor in tensors.items()}, overwrite)


class _Reader(NamedTuple):
    source: str | Path
    header: IndexHeader
    file: Any

    def damaged(self, problem: str) -> ArtifactError:
        return ArtifactError(f"{self.source} is damaged: {problem}. Copy it again, or index the document again.")

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if self.file.shape(name) != list(shape):
            raise self.damaged(f"it has no {name} of shape {list(shape)}")

    def take(self, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        self.require(name, shape)
        stored = self.file.read(name)
        if not (stored.dtype == like.dtype or (stored.is_floating_point() and like.is_floating_point())):
            raise self.damaged(f"{name} is {stored.dtype}")
        tensor = stored.to(like, copy=True)  # So that it doesn't change with the mapped file.
        if not tensor.isfinite().all():
            raise self.damaged(f"{name} is not finite in {like.dtype}")
        return tensor

    def ledger(self, like: Tensor) -> Ledger:
        ledger, shape = Ledger(), (self.header.sequences, self.header.tokens)
        ledger.append(self.take("token_ids", shape, like.long()), None)
        ledger.adopt_mask(self.take("is_real", shape, like.bool()))
        return ledger

    def layer(self, n: int, like: Tensor) -> OpenAttentionLayer:
        def record(shapes: Mapping[str, tuple[int, ...]], like: Tensor) -> dict[str, Tensor]:
            return {name: self.take(f"layers.{n}.{name}", shape, like) for name, shape in shapes.items()}

        header, layer = self.header, OpenAttentionLayer()
        _, heads, kv_heads, size = (int(header.fingerprint.architecture[key]) for key in _SIZES)
        rows = dict.fromkeys(("keys", "values"), (header.sequences, kv_heads, header.tokens, size))
        keys, _ = layer.update(*record(rows, like).values())
        layer.queries = QueryMemory(**record(QueryMemory.shapes(header.sequences, heads, size), wide(like)))
        layer.has_queries = True
        if header.settings and header.layouts:
            layer.plan, kind = Plan(header.settings, tuple(header.layouts)), SEARCHES[header.settings.search].codebook
            layer.codebook = kind(**record(kind.shapes(keys, heads, layer.plan.layouts, header.settings), wide(like)))
            if not (layer.codebook.scales() > 0).all():
                raise self.damaged(f"layer {n} has a scale that is not above 0")
        return layer


def load_index(source: str | Path, adapter: Adapter) -> Contents:
    adapter.require_all_heads("load an index")
    fingerprint = adapter.fingerprint()
    with open_artifact(source, IndexHeader) as (header, file), lasting(torch.device("cpu")):
        header.fingerprint.require_same(fingerprint, str(source), "Index the document with this model.")
        reader = _Reader(source, header, file)
        ledger = reader.ledger(empty_like_output(adapter.decoder.embed_tokens))
        if ledger.token_ids.min() < UNKNOWN_TOKEN or ledger.token_ids.max() >= adapter.model.config.vocab_size:
            raise reader.damaged("a token is outside the vocabulary")
        blocks = enumerate(adapter.decoder.layers)
        layers = [reader.layer(n, empty_like_output(block.input_layernorm)) for n, block in blocks]
    require_same_rows(str(source), adapter, ledger, layers)
    return Contents(fingerprint, header.model, ledger, layers, header.document_tokens, header.prompt_rows)


def read_header(source: str | Path) -> IndexHeader:
    """Of a file that has every layer's keys and values. None of them is read."""
    with open_artifact(source, IndexHeader) as (header, file):
        layers, _, kv_heads, size = (int(header.fingerprint.architecture[key]) for key in _SIZES)
        for name in (f"layers.{n}.{term}" for n in range(layers) for term in ("keys", "values")):
            _Reader(source, header, file).require(name, (header.sequences, kv_heads, header.tokens, size))
        return header


def read_cluster_sizes(source: str | Path) -> Iterator[Tensor]:
    """Layer by layer, the rows in each cluster of each head. It needs no model."""
    with open_artifact(source, IndexHeader) as (header, file):
        reader, like = _Reader(source, header, file), torch.empty(0)
        is_real = reader.ledger(like).is_real
        for n in range(int(header.fingerprint.architecture["layers"])):
            layer = reader.layer(n, like)
            assert layer.plan is not None
            settings, layouts = layer.plan
            rows = Rows(layer.storage, is_real, layer.codebook)
            counts = SEARCHES[settings.search].index_type.build(rows, layouts, "torch").counts
            yield torch.cat([own[:, : max(x.clusters, 1)].flatten() for own, x in zip(counts, layouts, strict=True)])
