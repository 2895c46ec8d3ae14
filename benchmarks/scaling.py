"""The commands' time and peak memory on a usual input, and on one ten times as large.

python -m benchmarks.scaling prompts
python -m benchmarks.scaling documents

The documents go to a model of SmolLM2-135M's shape with random weights, since its own context is too short.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sparseattn_core.cli import print_records
from sparseattn_core.prompts import load_prompts

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_CLIP = "--height 96 --width 128 --frames 5 --steps 5 --checks 0"
_MEASURED = """
import atexit, json, re, runpy, sys, torch
def report():
    host = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    print(json.dumps([host, torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0]))
atexit.register(report)
runpy.run_module(sys.argv.pop(1) + "_plugin", run_name="__main__")
"""


def _measure(size: str, command: str, folder: Path) -> dict[str, str]:
    start, words = time.perf_counter(), command.split()
    run = subprocess.run([sys.executable, "-c", _MEASURED, *words], cwd=folder, stdout=subprocess.PIPE, check=True)
    seconds, (host, gpu) = time.perf_counter() - start, json.loads(run.stdout.splitlines()[-1])
    memory = {"host GB": f"{host / 1e9:.2f}", "GPU GB": f"{gpu / 1e9:.2f}"}
    return {"command": " ".join(words[:2]), "input": size, "seconds": f"{seconds:.0f}", **memory}


def _prompts(folder: Path) -> Iterator[dict[str, str]]:
    for plugin, name, model in (
        ("sinksparse", "small-wan", f"small-wan {_SMALL_CLIP}"),
        ("openattn", "passages", _SMOL),
    ):
        for times in (1, 10):
            (folder / "set.json").write_text(json.dumps(prompts := load_prompts(name) * times))
            command = f"{plugin} calibrate --model {model} --prompts set.json --out out --force"
            yield _measure(f"{len(prompts)} prompts", command, folder)


def _documents(folder: Path) -> Iterator[dict[str, str]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(_SMOL)
    config = AutoConfig.from_pretrained(_SMOL, max_position_embeddings=2**17)
    for part in (tokenizer, AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(folder / "model")
    token_ids = tokenizer.encode("\n".join(topics.values()), verbose=False)
    for tokens in (7000, 70_000):
        (folder / "text").write_text(tokenizer.decode(token_ids[:tokens]), encoding="utf-8")
        for command in (
            "index --document text --out out --force",
            "generate --index out --prompt Why? --max-new-tokens 32",
        ):
            yield _measure(f"{tokens:,} tokens", f"openattn {command} --model model --budget 0.03", folder)


def main(inputs: Literal["prompts", "documents"]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_records(inputs, (_prompts if inputs == "prompts" else _documents)(Path(folder)))


if __name__ == "__main__":
    typer.run(main)
