"""A decoder's rotary embedding: what its frequencies are, and a copy of it that has others."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.kv_cache.origin import Rope

_FREQUENCIES = "inv_freq"


def _tables_of(module: Any) -> list[str]:
    names = (name for name, _ in module.named_buffers(recurse=False))
    return sorted(x.removesuffix(_FREQUENCIES) for x in names if x.endswith(_FREQUENCIES) and "original" not in x)


class ModelRope:
    """A *table* is a set of frequencies, named by its buffer's prefix. Gemma 3 has two, and GPT-2 none."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._name = next((name for name, child in decoder.named_children() if _tables_of(child)), None)
        self.tables = _tables_of(self._module) if self._name else []

    @property
    def _module(self) -> Any:
        return getattr(self._decoder, self._name) if self._name else None

    def frequencies(self, table: str) -> Tensor:
        return getattr(self._module, table + _FREQUENCIES)

    @property
    def depends_on_length(self) -> bool:
        kinds = str(getattr(self._module, "rope_type", ""))
        return "dynamic" in kinds or "longrope" in kinds

    def _joined(self, module: Any, seq_len: int, suffix: str = _FREQUENCIES) -> Rope:
        frequencies = [x for table in self.tables for x in getattr(module, table + suffix).tolist()]
        scaling = math.prod(float(getattr(module, f"{table}attention_scaling", 1)) for table in self.tables)
        return Rope(frequencies=frequencies, scaling=scaling, seq_len=seq_len)

    def split(self, rope: Rope) -> dict[str, Tensor]:
        sizes = [len(self.frequencies(table)) for table in self.tables]
        return dict(zip(self.tables, torch.tensor(rope.frequencies).split(sizes), strict=True)) if sizes else {}

    def _adapt(self, module: Any, seq_len: int) -> None:
        for table in self.tables if self.depends_on_length else ():
            like = getattr(module, table + _FREQUENCIES)
            module(like, like.new_full((1, 1), seq_len - 1, dtype=torch.int64), *[table[:-1]] * bool(table))

    def at(self, seq_len: int, rounded_to: torch.dtype | None = None) -> Rope:
        """The RoPE that the model gives an input of this length. With a dtype, what its config gives in that dtype."""
        module = self._module
        if self.tables and (rounded_to or self.depends_on_length):
            dtype = rounded_to or getattr(module, f"{self.tables[0]}original_{_FREQUENCIES}").dtype
            with torch.device("cpu"):
                self._adapt(module := type(module)(module.config).to(dtype), seq_len)
        return self._joined(module, seq_len)

    def reset(self) -> None:
        """Dynamic scaling keeps the frequencies of the longest input since the last short one."""
        self._adapt(self._module, 1)

    def stamp(self) -> tuple[Any, ...]:
        """It changes if the frequencies are edited, but not with the input's length."""
        rope = self._joined(self._module, 1, "original_" * self.depends_on_length + _FREQUENCIES)
        return *rope.frequencies, rope.scaling, str(getattr(self._decoder.config, "rope_parameters", None))

    def decoder_with(self, rope: Rope) -> Any:
        """A shallow copy of the decoder that keeps to `rope`. The model's own would adapt to a short input."""
        decoder = copy.copy(self._decoder)
        if self._name:
            module = vars(decoder)[self._name] = copy.copy(self._module)
            vars(module).pop("forward", None)  # accelerate's is bound to the original.
            for table, frequencies in self.split(rope).items():
                vars(module)[table + _FREQUENCIES] = frequencies.to(self.frequencies(table).device)
            if self.tables == [""]:
                module.rope_type, module.attention_scaling = "default", rope.scaling
            else:
                module.rope_type = {table[:-1]: "default" for table in self.tables}
        return decoder
