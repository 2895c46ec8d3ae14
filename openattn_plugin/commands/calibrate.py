"""`openattn calibrate`."""

from pathlib import Path

import torch

from openattn_plugin.calibration import calibrate
from openattn_plugin.commands.chat import Chat
from openattn_plugin.commands.recipe import Recipe
from openattn_plugin.ops.settings import Settings
from sparseattn_core.cli import progress_bars, say
from sparseattn_core.devices import choose_device
from sparseattn_core.outputs import prepare_output
from sparseattn_core.prompts import load_prompts


def run_calibration(recipe: Recipe, out: Path, device: str | None, force: bool) -> None:
    prompts = load_prompts(recipe.prompts)
    Settings.from_preset(**recipe.method)  # A misspelt key is an error for every command.
    prepare_output(out, force, recipe.prompts)
    chat = Chat(recipe, choose_device(device))
    sequences = [torch.tensor(chat.with_question(chat.document_ids(""), prompt)) for prompt in prompts]
    model = chat.model
    with progress_bars() as bars:
        geometry = calibrate(model, bars.track(sequences, description="Calibrating"), Path(recipe.prompts).name)
    geometry.save(out, overwrite=force)
    say(f"Wrote {out}, from {geometry.header.tokens:,} tokens in {geometry.header.prompts} prompts.")
