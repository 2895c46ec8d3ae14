"""Block masks as bits, with their header."""

import math
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from sinksparse_plugin.masks.header import Addition, MaskSet, MasksHeader
from sinksparse_plugin.settings import Settings
from sparseattn_core.artifacts import load_artifact, save_artifact
from sparseattn_core.block_sparse.blocks import count_blocks
from sparseattn_core.errors import ArtifactError, MismatchError
from sparseattn_core.fingerprint import Fingerprint

_BITS_SET = torch.tensor([byte.bit_count() for byte in range(256)])


class Masks:
    """Block masks, with all that inference needs to know about them.

    `bits[n]` belongs to `header.sets[n]`, and is uint8 (phases, layers, heads, blocks, ceil(blocks / 8)).
    """

    def __init__(self, header: MasksHeader, bits: list[Tensor], source: str = "The set of masks") -> None:
        self.header = header
        self.bits = bits
        self.source = source
        for mask_set, set_bits in zip(header.sets, bits, strict=True):
            if problem := self._problem(mask_set, set_bits):
                raise ArtifactError(f"{source} is damaged: {problem}. Copy it again, or calibrate again.")
        self.layer_densities = [[[_density(layer) for layer in phase] for phase in set_bits] for set_bits in bits]

    def _problem(self, mask_set: MaskSet, bits: Tensor) -> str | None:
        if mask_set.transformer not in self.header.fingerprints:
            return f"it has no fingerprint of {mask_set.transformer}"
        architecture = self.header.fingerprints[mask_set.transformer].architecture
        blocks = count_blocks(math.prod(mask_set.grid), self.settings.block_size)
        shape = [len(mask_set.phases), *map(architecture.get, ("layers", "heads")), blocks, count_blocks(blocks, 8)]
        if bits.dtype != torch.uint8 or list(bits.shape) != shape or bits.numel() == 0:
            return f"a mask is {bits.dtype} {list(bits.shape)}, not torch.uint8 {shape}"
        if blocks % 8 and (bits[..., -1] >> blocks % 8).any():
            return "a mask keeps a block that is out of range"
        if not bits.any(-1).all():
            return "a mask has a row with nothing kept"
        return None

    @property
    def settings(self) -> Settings:
        return self.header.settings

    @property
    def density(self) -> float:
        """The share of the grid's block pairs that are exact, over every self-attention call of a generation."""
        weighted = [
            (phase.calls, sum(layers) / len(layers))
            for mask_set, phases in zip(self.header.sets, self.layer_densities, strict=True)
            for phase, layers in zip(mask_set.phases, phases, strict=True)
        ]
        return sum(calls * density for calls, density in weighted) / sum(calls for calls, _ in weighted)

    def head_densities(self, mask_set: int) -> Tensor:
        """(phases, layers, heads) of one set."""
        bits = self.bits[mask_set]
        return torch.tensor([_density(head[None]) for head in bits.flatten(0, 2)]).view(bits.shape[:3])

    def require_addable(self, settings: Settings, fingerprints: dict[str, Fingerprint]) -> None:
        for key, value in self.settings.observed().items():
            if value != (found := getattr(settings, key)):
                raise MismatchError(f"{self.source} has {key} {value}, not {found}. Use that, or make another file.")
        for name in self.header.fingerprints.keys() & fingerprints.keys():
            self.header.fingerprints[name].require_same(fingerprints[name], self.source, "Make another file.")

    @property
    def grids(self) -> set[tuple[int, int, int]]:
        return {mask_set.grid for mask_set in self.header.sets}

    def _origins(self) -> list[Addition]:
        header, added = self.header, {grid for addition in self.header.additions for grid in addition.grids}
        first = Addition(grids=sorted(self.grids - added), provenance=header.provenance, validation=header.validation)
        return [first, *header.additions]

    def with_grids_of(self, other: "Masks") -> "Masks":
        """These masks, and those of the same model at other grids. At a grid that both have, `other`'s are kept."""
        ours, new = self.header, other.header
        self.require_addable(new.settings, new.fingerprints)
        kept = [n for n, mask_set in enumerate(ours.sets) if mask_set.grid not in other.grids]
        left = [x.model_copy(update={"grids": sorted(set(x.grids) - other.grids)}) for x in self._origins()]
        first, *additions = (origin for origin in left + other._origins() if origin.grids)
        header = MasksHeader(
            settings=ours.settings,
            provenance=first.provenance,
            fingerprints=new.fingerprints | ours.fingerprints,
            sets=[ours.sets[n] for n in kept] + new.sets,
            validation=first.validation,
            additions=additions,
        )
        return Masks(header, [self.bits[n] for n in kept] + other.bits)

    def for_bare_transformer(self, fingerprint: Fingerprint) -> "Masks":
        """Of two experts' masks, those of the one with these weights, under the name that a bare model has."""
        known = self.header.fingerprints
        names = [name for name in known if known[name].has_same_weights(fingerprint)]
        ours = [n for n, mask_set in enumerate(self.header.sets) if mask_set.transformer in names[:1]]
        if not ours or "transformer" in names:
            return self
        sets = [self.header.sets[n].model_copy(update={"transformer": "transformer"}) for n in ours]
        header = self.header.model_copy(update={"sets": sets, "fingerprints": {"transformer": known[names[0]]}})
        return Masks(header, [self.bits[n] for n in ours], self.source)

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        save_artifact(path, self.header, {f"bits.{n}": bits for n, bits in enumerate(self.bits)}, overwrite)

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Read a local file, or `hf://owner/repo/file` from the Hugging Face Hub."""
        header, tensors = load_artifact(source, MasksHeader)
        return cls(header, [tensors.get(f"bits.{n}", torch.empty(0)) for n in range(len(header.sets))], str(source))

    def __repr__(self) -> str:
        return f"Masks(preset={self.settings.preset!r}, density={self.density:.3f}, grids={sorted(self.grids)})"


def _density(bits: Tensor) -> float:
    heads, blocks, _ = bits.shape
    return int((bits.flatten().bincount(minlength=256) * _BITS_SET).sum()) / (heads * blocks**2)
