"""A saved cache. docs/formats.md describes the format.

It holds no positions, only what was fitted. Labels, codes and member lists are worked out again from that, so nothing
in a file can send a kernel out of bounds.
"""

from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from transformers import DynamicCache

from openattn_plugin.adapter import Adapter, empty_like_output
from openattn_plugin.layer import OpenAttentionLayer, Plan
from openattn_plugin.ledger import UNKNOWN_TOKEN, Ledger
from openattn_plugin.ops.codebook import Codebook
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.queries import QueryMemory
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import lasting, wide
from sparseattn_core.artifacts import Header, load_artifact, save_artifact
from sparseattn_core.errors import ArtifactError, MismatchError
from sparseattn_core.fingerprint import Fingerprint

_PROBE_TOKENS = 16
_PROBE_TOLERANCE = 0.1  # Well above what another dtype changes.


class IndexHeader(Header):
    kind = "index"
    format_version = 1

    fingerprint: Fingerprint
    sequences: PositiveInt
    tokens: PositiveInt
    document_tokens: NonNegativeInt
    prompt_rows: list[NonNegativeInt] | None
    settings: Settings | None  # These two are null if there are no clusters.
    layouts: Annotated[list[Layout], Field(min_length=1)] | None


class Contents(NamedTuple):
    fingerprint: Fingerprint
    ledger: Ledger
    layers: list[OpenAttentionLayer]
    document_tokens: int
    prompt_rows: list[int] | None


def save_index(path: str | Path, contents: Contents, overwrite: bool) -> None:
    fingerprint, ledger, layers, document_tokens, prompt_rows = contents
    plan = layers[0].plan if all(layer.codebook and layer.plan == layers[0].plan for layer in layers) else None
    tensors = {"token_ids": ledger.token_ids[:, : ledger.length], "is_real": ledger.is_real[:, : ledger.length]}
    for n, layer in enumerate(layers):
        own = dict(zip(("keys", "values"), layer.storage.in_use(), strict=True)) | layer.queries.tensors()
        if plan and layer.codebook:
            clusters = max(1, *(layout.clusters for layout in plan.layouts))
            own |= layer.codebook.tensors() | {"centroids": layer.codebook.centroids[:, :, :clusters]}
        tensors |= {f"layers.{n}.{name}": tensor for name, tensor in own.items()}
    header = IndexHeader(
        fingerprint=fingerprint,
        sequences=len(ledger.token_ids),
        tokens=ledger.length,
        document_tokens=document_tokens,
        prompt_rows=prompt_rows,
        settings=plan.settings if plan else None,
        layouts=list(plan.layouts) if plan else None,
    )
    save_artifact(path, header, {name: tensor.detach().cpu() for name, tensor in tensors.items()}, overwrite)


def load_index(source: str | Path, adapter: Adapter) -> Contents:
    header, tensors = load_artifact(source, IndexHeader)
    fingerprint = adapter.fingerprint()
    header.fingerprint.require_same(fingerprint, str(source), "Index the document with this model.")

    def damaged(problem: str) -> ArtifactError:
        return ArtifactError(f"{source} is damaged: {problem}. Copy it again, or index the document again.")

    def take(name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if name not in tensors or tensors[name].shape != shape:
            raise damaged(f"it has no {name} of shape {list(shape)}")
        tensor = tensors.pop(name).to(like)
        if not tensor.isfinite().all():
            raise damaged(f"{name} is not finite in {like.dtype}")
        return tensor

    batch, tokens, config = header.sequences, header.tokens, adapter.model.config
    if any(values is not None and len(values) != batch for values in (header.prompt_rows, header.layouts)):
        raise damaged("its header disagrees on the number of sequences")
    with lasting(torch.device("cpu")):
        like_ids = empty_like_output(adapter.decoder.embed_tokens).long()
        ids, is_real = take("token_ids", (batch, tokens), like_ids), take("is_real", (batch, tokens), like_ids.bool())
        if ids.min() < UNKNOWN_TOKEN or ids.max() >= config.vocab_size:
            raise damaged("a token is outside the vocabulary")
        ledger, layers = Ledger(), []
        ledger.append(ids, None)
        ledger.adopt_mask(is_real)
        for n, block in enumerate(adapter.decoder.layers):
            layer, like, size = OpenAttentionLayer(), empty_like_output(block.input_layernorm), block.self_attn.head_dim
            rows = batch, config.num_key_value_heads, tokens, size
            keys, _ = layer.update(take(f"layers.{n}.keys", rows, like), take(f"layers.{n}.values", rows, like))

            def record(shapes: dict[str, tuple[int, ...]], n: int = n, like: Tensor = like) -> dict[str, Tensor]:
                return {name: take(f"layers.{n}.{name}", shape, wide(like)) for name, shape in shapes.items()}

            layer.queries = QueryMemory(**record(QueryMemory.shapes(batch, config.num_attention_heads, size)))
            layer.has_queries = True
            if header.settings and header.layouts:
                layer.plan = Plan(header.settings, tuple(header.layouts))
                shapes = Codebook.shapes(keys, config.num_attention_heads, layer.plan.layouts, header.settings)
                layer.codebook = Codebook(**record(shapes))
            layers.append(layer)
    _require_same_rows(str(source), adapter, ledger, layers)
    return Contents(fingerprint, ledger, layers, header.document_tokens, header.prompt_rows)


@torch.no_grad()
def _require_same_rows(source: str, adapter: Adapter, ledger: Ledger, layers: list[OpenAttentionLayer]) -> None:
    """Masks and geometries suit a model with a LoRA or another rotary scaling. Its keys and values are its own."""
    rows = ledger.is_real[0, : ledger.length].nonzero()[:_PROBE_TOKENS, 0]
    token_ids = ledger.token_ids[:1, rows]
    if not len(rows) or (token_ids == UNKNOWN_TOKEN).any():
        return
    # Padding may or may not have counted towards the positions, so only the values can be compared then.
    terms = ("keys", "values") if rows[-1] == len(rows) - 1 else ("values",)
    probe = DynamicCache()
    adapter.decoder.forward(input_ids=token_ids, **{adapter.cache_keyword: probe})
    for layer, own in zip(layers, probe.layers, strict=True):
        for term in terms:
            expected = getattr(own, term).float()
            gap = getattr(layer, term)[:1, :, rows.to(layer.device)].to(expected) - expected
            if not gap.norm() <= _PROBE_TOLERANCE * expected.norm():
                raise MismatchError(
                    f"{source} holds other {term} than this model makes, as with another LoRA or rotary scaling. "
                    "Index the document with this model."
                )
