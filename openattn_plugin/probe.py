"""Telling whether a cache's rows are what a model would make of its tokens now."""

import torch
from transformers import DynamicCache

from openattn_plugin.adapter import Adapter
from openattn_plugin.layer import OpenAttentionLayer
from openattn_plugin.ledger import UNKNOWN_TOKEN, Ledger
from sparseattn_core.errors import MismatchError

_PROBE_TOKENS = 16
_PROBE_TOLERANCE = 0.1  # Well above what another dtype changes.


@torch.no_grad()
def require_same_rows(source: str, adapter: Adapter, ledger: Ledger, layers: list[OpenAttentionLayer]) -> None:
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
                    f"{source} holds other {term} than this model makes, as with another LoRA, quantisation or "
                    "rotary scaling. Index the document with this model."
                )
