"""What tells one generation's masks from another's."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.integrations.diffusers.adapters.base import read_from_disk
from sinksparse_plugin.masks.header import MasksHeader
from sinksparse_plugin.settings import Settings
from sparseattn_core.fingerprint import Fingerprint, adapters_in_force


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def prompt_digest(embeddings: Tensor) -> str:
    return _digest(embeddings.detach().float().cpu().numpy().tobytes())


def _plain_parameters(blocks: list[Any]) -> Iterator[tuple[nn.Module, str]]:
    """All but the quantised ones, so that a LoRA shows whether it is fused or not."""
    for module in (module for block in blocks for module in block.modules()):
        for name, parameter in module.named_parameters(recurse=False):
            if type(parameter) is nn.Parameter and parameter.is_floating_point():
                yield module, name


def _step_cache(model: Any) -> dict[str, Any]:
    """What it skips is never observed."""
    config = getattr(model, "_cache_config", None)
    return {} if config is None else {name: value for name, value in vars(config).items() if not callable(value)}


def generation_key(
    pipe: Any, latents_shape: tuple[int, ...], settings: Settings, density: float, options: Options
) -> str:
    """For the generation whose steps are about to begin."""
    models = {
        name: [
            Fingerprint.of({}, read_from_disk(model, _plain_parameters(adapter.blocks(model)))).sample,
            adapters_in_force(model.modules()),
            _step_cache(model),
        ]
        for name, (model, adapter) in adapted_transformers(pipe).items()
    }
    keywords = getattr(pipe, "attention_kwargs", None) or getattr(pipe, "joint_attention_kwargs", None) or {}
    timesteps = [round(timestep, 1) for timestep in pipe.scheduler.timesteps[-pipe.num_timesteps :].tolist()]
    schedule = type(pipe.scheduler).__name__, timesteps, pipe.config.get("boundary_ratio")
    method = MasksHeader.format_version, settings.model_dump(), density, options.int8_qk, sorted(options.dense_layers)
    parts = type(pipe).__name__, models, keywords.get("scale", 1.0), latents_shape, schedule, method
    return _digest(json.dumps(parts, default=str).encode())
