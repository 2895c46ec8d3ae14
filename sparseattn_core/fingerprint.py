"""Recognising a model again, whatever its dtype, LoRAs or quantisation."""

from collections.abc import Iterable
from typing import Self

import torch
from accelerate.utils import align_module_device
from torch import nn

from sparseattn_core.errors import MismatchError
from sparseattn_core.schema import Schema

_VALUES_PER_PARAMETER = 8


class Fingerprint(Schema):
    """A model's shape, and a sample of the parameters that LoRAs and quantisers leave alone.

    The sample is compared within rounding, which a hash could not be.
    """

    architecture: dict[str, int | str]
    sample: list[float]
    relative_rounding: float
    absolute_rounding: float

    @classmethod
    def of(cls, architecture: dict[str, int | str], parameters: Iterable[tuple[nn.Module, str]]) -> Self:
        sample: list[float] = []
        # Weights in any dtype may have been through either 16-bit type on their way here.
        formats = [torch.finfo(torch.bfloat16), torch.finfo(torch.float16)]
        for module, name in parameters:
            module = getattr(module, "base_layer", module)  # peft wraps the layers that it adapts.
            with align_module_device(module):  # An offloaded module holds no values until it is called.
                values = getattr(module, name).detach()
                if hasattr(values, "full_tensor"):  # Tensor parallelism has dealt it among the processes.
                    values = values.full_tensor()
                # An embedding's first row is often the padding's, and all zeros.
                values = (values[:, 0] if isinstance(module, nn.Embedding) else values.flatten())[
                    :_VALUES_PER_PARAMETER
                ]
                sample += values.float().tolist()
            formats.append(torch.finfo(values.dtype))
        return cls(
            architecture=architecture,
            sample=sample,
            relative_rounding=max(f.eps for f in formats),
            absolute_rounding=max(f.eps * f.smallest_normal for f in formats),
        )

    def require_same(self, model: "Fingerprint", artifact: str, weights_remedy: str | None) -> None:
        """Raise unless `model` is this model. With no `weights_remedy`, only the architecture is compared."""
        for key in {**self.architecture, **model.architecture}:
            if (made_for := self.architecture.get(key)) != (found := model.architecture.get(key)):
                raise MismatchError(
                    f"{artifact} was made for a model with {key} {made_for}, and this one has {found}. "
                    "Make one for this model."
                )
        if weights_remedy is not None and not self.has_same_weights(model):
            raise MismatchError(f"{artifact} was made for a model of this shape with other weights. {weights_remedy}")

    def has_same_weights(self, other: "Fingerprint") -> bool:
        return len(self.sample) == len(other.sample) and torch.allclose(
            torch.tensor(self.sample),
            torch.tensor(other.sample),
            rtol=max(self.relative_rounding, other.relative_rounding),
            atol=max(self.absolute_rounding, other.absolute_rounding),
        )
