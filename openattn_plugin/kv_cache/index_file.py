"""A saved cache. docs/formats.md describes the format.

It holds no positions, only what was fitted. Labels, codes and member lists are worked out again from that, so nothing
in a file can send a kernel out of bounds.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.layer import Fit, LayerIndex
from openattn_plugin.cluster_index.layout import MAX_CLUSTERS, Layout
from openattn_plugin.cluster_index.per_sequence import persistent_tensors
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.cluster_index.searches import SEARCHES
from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.kv_cache.cache import KVCache, LayerCache
from openattn_plugin.kv_cache.history import UNKNOWN_TOKEN, TokenHistory
from openattn_plugin.kv_cache.origin import Origin, Rope
from openattn_plugin.kv_cache.state import CacheState
from openattn_plugin.kv_cache.storage import ContiguousStorage
from openattn_plugin.settings import Settings
from sparseattn_core.artifacts import Header, TensorFile, open_artifact, save_artifact
from sparseattn_core.errors import ArtifactError, InputError, MismatchError, UnsupportedError
from sparseattn_core.fingerprint import Fingerprint
from sparseattn_core.precision import at_least_float32

_SIZES = ("layers", "heads", "KV heads", "head size")


class IndexHeader(Header):
    kind = "index"
    format_version = 2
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
    # Version 1 has none of these.
    rope: Rope | None = None
    windows: list[PositiveInt | None] | None = None
    weights_digest: str | None = None
    sparse_tokens: NonNegativeInt = 0

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(values is not None and len(values) != self.sequences for values in (self.prompt_rows, self.layouts)):
            raise ValueError("its header disagrees on the number of sequences")
        if (self.settings is None) != (self.layouts is None):
            raise ValueError("its header has only one of the settings and the layouts")
        counts = [self.document_tokens, self.sparse_tokens, *(self.prompt_rows or [])]
        counts += [n for layout in self.layouts or [] for n in layout[1:]]
        if not all(0 <= count <= self.tokens for count in counts):
            raise ValueError("its header counts more tokens than it has, or fewer than none")
        for layout in self.layouts or []:
            if not (0 < layout.millionths <= MILLION and layout.recent and layout.num_clusters <= MAX_CLUSTERS):
                raise ValueError("a layout is out of range")
        if not all(isinstance(size, int) and size > 0 for size in map(self.fingerprint.architecture.get, _SIZES)):
            raise ValueError("its fingerprint lacks the model's sizes")
        if self.rope and self.rope.seq_len > 2**31:
            raise ValueError("its RoPE is for a length that no model has")
        return self

    def sizes(self) -> tuple[int, int, tuple[int, ...]]:
        """The number of layers and of heads, and the shape of a layer's keys."""
        num_layers, num_heads, num_kv_heads, head_dim = (int(self.fingerprint.architecture[key]) for key in _SIZES)
        return num_layers, num_heads, (self.sequences, num_kv_heads, self.tokens, head_dim)


def save_index(path: str | Path, cache: KVCache, overwrite: bool) -> None:
    """Of an index, only the document is written. Of any other cache, all its tokens."""
    cache.recover()
    state, origin, document = cache.state, cache.state.origin, cache.state.document
    if origin is None or not (document or (state.queries and state.first_custom_mask is None)):
        raise InputError("This cache holds no prompt that the plugin has read. Make one with `openattn.index`.")
    if len({(layer.storage.view.shape[1], layer.storage.view.shape[3]) for layer in cache.layers}) > 1:
        raise UnsupportedError("The layers differ in their heads, so this cache can't be saved.")
    if cache.layers[0].storage.view.shape[1] != origin.fingerprint.architecture["KV heads"]:
        raise UnsupportedError("Under tensor parallelism a process has only some heads, and can't save an index.")
    if document:
        history, queries, fits = document.history, document.queries, document.fits
    else:
        history, queries, fits = state.history, state.queries, cache.fits()
    prompt_lens = history.num_valid if document else state.prompt_lens
    header = IndexHeader(
        fingerprint=origin.fingerprint,
        model=origin.model,
        sequences=len(history.num_valid),
        tokens=history.length,
        document_tokens=history.length if document else 0,
        prompt_rows=None if prompt_lens is None else list(prompt_lens),
        settings=fits[0].settings if fits else None,
        layouts=list(fits[0].layouts) if fits else None,
        rope=origin.rope,
        windows=list(origin.windows),
        weights_digest=origin.weights_digest,
        sparse_tokens=min(state.sparse_len, history.length),
    )
    tensors, (_, num_heads, kv_shape) = {"token_ids": history.token_ids, "is_real": history.valid_mask}, header.sizes()
    for n, layer in enumerate(cache.layers):
        keys, values = document.read(n, layer.storage) if document else layer.storage.read(0, history.length)
        held = {"keys": keys, "values": values, **queries[n].tensors()}
        if fits:  # Once sequences have been dropped from the batch, there may be more clusters than any of them uses.
            codebook, settings, layouts = fits[n]
            shapes = codebook.shapes(kv_shape, num_heads, layouts, settings)
            held |= {name: x[tuple(map(slice, shapes[name]))] for name, x in codebook.tensors().items()}
        tensors |= {f"layers.{n}.{name}": tensor.detach().cpu() for name, tensor in held.items()}
    save_artifact(path, header, tensors, overwrite)


class _Reader(NamedTuple):
    source: str | Path
    header: IndexHeader
    file: TensorFile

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

    def history(self, like: Tensor) -> TokenHistory:
        shape = self.header.sequences, self.header.tokens
        return TokenHistory.of(self.take("token_ids", shape, like.long()), self.take("is_real", shape, like.bool()))

    def layer(self, n: int, like: Tensor) -> tuple[LayerCache, QueryMemory]:
        def record(shapes: Mapping[str, tuple[int, ...]], like: Tensor) -> dict[str, Tensor]:
            return {name: self.take(f"layers.{n}.{name}", shape, like) for name, shape in shapes.items()}

        header, (_, num_heads, kv_shape), fit = self.header, self.header.sizes(), None
        storage = ContiguousStorage(**record({"keys": kv_shape, "values": kv_shape}, like))
        storage.reserve(header.tokens, header.tokens + 1)
        query_shapes = QueryMemory.shapes(header.sequences, num_heads, kv_shape[3])
        queries = QueryMemory(**record(query_shapes, at_least_float32(like)))
        if header.settings and header.layouts:
            layouts, codebook_type = tuple(header.layouts), SEARCHES[header.settings.search].codebook_type
            shapes = codebook_type.shapes(kv_shape, num_heads, layouts, header.settings)
            fit = Fit(codebook_type(**record(shapes, at_least_float32(like))), header.settings, layouts)
            if not (fit.codebook.divisors() > 0).all():
                raise self.damaged(f"layer {n} has a scale that is not above 0")
        return LayerCache(storage, LayerIndex(fit)), queries


class Destination(NamedTuple):
    """The model that a file is loaded for. The tensors are empty, and give a device and a dtype."""

    origin: Origin
    vocab_size: int
    like_embeddings: Tensor
    like_layers: list[Tensor]


def load_index(source: str | Path, model: Destination) -> tuple[KVCache, IndexHeader]:
    """The caller must still check that the model makes these keys, and then mark the document."""
    with open_artifact(source, IndexHeader) as (header, file), persistent_tensors(torch.device("cpu")):
        header.fingerprint.require_same(model.origin.fingerprint, str(source), "Index the document with this model.")
        if header.windows is not None and tuple(header.windows) != model.origin.windows:
            raise MismatchError(f"{source} was made with other sliding windows. Index the document with this model.")
        reader = _Reader(source, header, file)
        history = reader.history(model.like_embeddings)
        if history.token_ids.min() < UNKNOWN_TOKEN or history.token_ids.max() >= model.vocab_size:
            raise reader.damaged("a token is outside the vocabulary")
        layers, queries = zip(*(reader.layer(n, like) for n, like in enumerate(model.like_layers)), strict=True)
        rounding = torch.finfo(file.dtype("layers.0.keys")).eps
    origin = Origin(
        model.origin.fingerprint, header.model, model.origin.windows, header.rope, header.weights_digest, None, rounding
    )
    prompt_lens = None if header.prompt_rows is None else tuple(header.prompt_rows)
    state = CacheState(history, origin, queries, prompt_lens=prompt_lens, sparse_len=header.sparse_tokens)
    return KVCache(state, list(layers)), header


def read_header(source: str | Path) -> IndexHeader:
    """Of a file that has every layer's keys and values. None of them is read."""
    with open_artifact(source, IndexHeader) as (header, file):
        num_layers, _, kv_shape = header.sizes()
        for name in (f"layers.{n}.{term}" for n in range(num_layers) for term in ("keys", "values")):
            _Reader(source, header, file).require(name, kv_shape)
        return header


def read_cluster_sizes(source: str | Path) -> Iterator[Tensor]:
    """Layer by layer, the tokens in each cluster of each head. It needs no model, but the file must have clusters."""
    with open_artifact(source, IndexHeader) as (header, file):
        reader, like = _Reader(source, header, file), torch.empty(0)
        history = reader.history(like)
        for n in range(header.sizes()[0]):
            layer, _ = reader.layer(n, like)
            assert layer.clusters.fit is not None
            codebook, settings, layouts = layer.clusters.fit
            batch = DecodeBatch.of(history.mask_buffer, history.length, history.num_valid, layouts, settings, "torch")
            counts = SEARCHES[settings.search].index_type.build(codebook, layer.storage.view, batch).counts
            yield torch.cat([counts[slot, :, : max(x.num_clusters, 1)].flatten() for slot, x in enumerate(layouts)])
