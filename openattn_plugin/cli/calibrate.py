"""`openattn calibrate`."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import torch

from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.cluster_index.geometry import Geometry
from openattn_plugin.integrations.transformers.calibration import geometries_so_far
from openattn_plugin.settings import Settings
from sparseattn_core.cli import progress_bars, say
from sparseattn_core.devices import choose_device
from sparseattn_core.errors import MismatchError
from sparseattn_core.outputs import prepare_output
from sparseattn_core.paths import expanded
from sparseattn_core.prompts import load_prompts


def run_calibration(recipe: Recipe, out: Path, device: str | None, force: bool) -> None:
    prompts = load_prompts(recipe.prompts)
    Settings.from_preset(**recipe.method)  # A misspelt key is an error for every command.
    prepare_output(out, force, recipe.prompts)
    checkpoint = expanded(out.with_name(f"{out.name}.unfinished"))
    digest = hashlib.sha256(json.dumps([prompts, recipe.dtype]).encode()).hexdigest()
    geometry = Geometry.load(checkpoint) if checkpoint.exists() else None
    if geometry and geometry.header.prompt_set != digest:
        raise MismatchError(f"{checkpoint} is from a calibration on other prompts. Run that one, or delete the file.")
    chat = Chat(recipe, choose_device(device))
    left = prompts[geometry.header.prompts if geometry else 0 :]
    sequences = [torch.tensor(chat.with_question(chat.document_ids(""), prompt)) for prompt in left]
    if geometry:
        say(f"{checkpoint} has {geometry.header.prompts} of the {len(prompts)} prompts.")
    steps = geometries_so_far(chat.model, sequences, digest, geometry)
    with progress_bars() as bars:
        for geometry in bars.track(steps, len(sequences), description="Calibrating"):
            geometry.save(checkpoint, overwrite=True)
    assert geometry is not None
    header = geometry.header.model_copy(update={"prompt_set": Path(recipe.prompts).name})
    replace(geometry, header=header).save(out, overwrite=force)
    checkpoint.unlink()
    say(f"Wrote {out}, from {header.tokens:,} tokens in {header.prompts} prompts.")
