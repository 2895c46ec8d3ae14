"""A ComfyUI node that makes a model's long self-attention sparse. docs/sinksparse.md says how to install it."""

import functools
from collections.abc import Callable
from typing import Any, get_args

from torch import Tensor

from sinksparse_plugin.attention.padding import padding_of
from sinksparse_plugin.selection.attention import DEFAULT_DENSITY, sparse_attention
from sparseattn_core.backends import choose_backend
from sparseattn_core.block_sparse.pattern import Precision
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share

_OVERRIDE = "optimized_attention_override"
_LONGEST_TEXT = 1024  # A text refiner has little time to gain, and every token depends on it.


def _attend(
    density: float,
    precision: Precision,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> Tensor | None:
    """With ComfyUI's arguments and layouts. It gives None for a call that must stay as it is."""
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
    is_long = q.shape[2] == k.shape[2] > _LONGEST_TEXT
    # On a GPU the PyTorch path is slower than dense attention.
    if not is_long or k.shape != v.shape or (q.is_cuda and choose_backend("auto", q, k, v)[0] != "triton"):
        return None
    padding = padding_of(mask[:, None] if mask is not None and mask.ndim == 3 else mask, len(k), k.shape[2])
    if not padding.is_whole_mask():
        return None
    options: dict[str, Any] = {"scale": kwargs.get("scale"), "key_mask": padding.key_mask}
    out = sparse_attention(q, k.to(q), v.to(q), density, precision=precision, **options)
    out = padding.without_hidden_queries(out.transpose(1, 2))
    return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


class SinkSparse:
    CATEGORY, FUNCTION, RETURN_TYPES = "model_patches", "patch", ("MODEL",)
    DESCRIPTION = "Sparse self-attention, in the steps from start_percent to end_percent. It needs no calibration."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def share(default: float, least: float = 0.0) -> tuple[str, dict[str, float]]:
            return "FLOAT", {"default": default, "min": least, "max": 1.0, "step": 0.01}

        shares = {"density": share(DEFAULT_DENSITY, 0.01), "start_percent": share(0.0), "end_percent": share(1.0)}
        return {"required": {"model": ("MODEL",), **shares}, "optional": {"precision": (list(get_args(Precision)),)}}

    def patch(
        self, model: Any, density: float, start_percent: float, end_percent: float, precision: Precision = "auto"
    ) -> tuple[Any]:
        require_share("density", density)
        if start_percent > end_percent:
            raise InputError(f"start_percent, {start_percent}, is above end_percent, {end_percent}.")
        highest, lowest = map(model.get_model_object("model_sampling").percent_to_sigma, (start_percent, end_percent))
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        earlier = options.get(_OVERRIDE)

        @functools.lru_cache(maxsize=1)  # A step's layers share one tensor, and reading it waits for the device.
        def is_in_range(sigmas: Tensor | None) -> bool:
            return sigmas is None or lowest <= sigmas.max().item() <= highest

        def override(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            is_sparse = density < 1 and is_in_range(kwargs.get("transformer_options", {}).get("sigmas"))
            if is_sparse and (out := _attend(density, precision, *args, **kwargs)) is not None:
                return out
            return earlier(stock, *args, **kwargs) if earlier else stock(*args, **kwargs)

        options[_OVERRIDE] = override
        return (model,)


NODE_CLASS_MAPPINGS = {"SinkSparse": SinkSparse}
