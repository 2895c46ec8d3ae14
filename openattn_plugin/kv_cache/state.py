"""Everything that a cache knows besides its layers' keys, values and clusters, as one value."""

from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from openattn_plugin.cluster_index.geometry import Geometry
from openattn_plugin.cluster_index.layer import Fit
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.kv_cache.document import Document
from openattn_plugin.kv_cache.history import TokenHistory
from openattn_plugin.kv_cache.origin import Origin


@dataclass(frozen=True)
class CacheState:
    history: TokenHistory = field(default_factory=TokenHistory)
    origin: Origin | None = None
    queries: tuple[QueryMemory, ...] = ()  # For each layer, once the plugin has read a prompt.
    geometry: Geometry | None = None  # The calibrated one that `queries` are known to have.
    # Each sequence's valid tokens when its prompt ended. From then on its queries are no longer recorded.
    prompt_lens: tuple[int, ...] | None = None
    document: Document | None = None
    has_document_geometry: bool = True  # Whether `queries` are still the document's, so that its fits hold.
    first_custom_mask: int | None = None  # The first position that came with a mask which isn't 2D.
    first_mask_edit: int | None = None  # The first position that came with a mask which changed earlier tokens'.
    sparse_len: int = 0  # No later token was read by a sparse prefill.

    def document_fit(self, layer: int) -> Fit | None:
        document = self.document
        if document and document.fits and self.has_document_geometry and self.first_mask_edit is None:
            return document.fits[layer].select(list(document.sources))
        return None

    def with_new_prompt(self) -> Self:
        """What follows is a prompt again, unless the cache is an index, whose prompt is its document."""
        if self.document is None:
            return replace(self, prompt_lens=None, geometry=None)
        lens = self.document.history.num_valid
        prompt_lens = tuple(lens[source] for source in self.document.sources)
        if self.first_mask_edit is not None:
            prompt_lens = tuple(map(min, prompt_lens, self.history.num_valid))
        return replace(self, prompt_lens=prompt_lens)

    def with_edited_mask(self, mask: Tensor | None) -> Self:
        first_edit = self.first_mask_edit or self.history.length
        return replace(self, history=self.history.with_mask(mask), first_mask_edit=first_edit).with_new_prompt()

    def truncated(self, length: int) -> Self:
        is_index = self.document is not None and length >= self.document.tail_start
        keeps_custom_mask = self.first_custom_mask is not None and self.first_custom_mask < length
        return replace(
            self,
            history=self.history.truncated(length),
            document=self.document if is_index else None,
            first_custom_mask=self.first_custom_mask if keeps_custom_mask else None,
            sparse_len=min(self.sparse_len, length),
        )

    def select(self, slots: list[int], sets_order: bool) -> Self:
        return replace(
            self,
            history=self.history.select(slots),
            queries=tuple(memory.select(slots) for memory in self.queries),
            prompt_lens=self.prompt_lens and tuple(self.prompt_lens[slot] for slot in slots),
            document=self.document and self.document.in_slots(slots, sets_order),
        )
