"""What imports what. A case that imports needs a process of its own, since that can't be undone."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path


def output_of(code):
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def test_sinksparse_runs_without_triton_distributed_support_and_the_other_plugin():
    code = """
import sys
sys.modules["triton"] = sys.modules["openattn_plugin"] = None
from tests.sinksparse.tiny import Wan, calibrated, sinksparse
import torch.distributed
vars(torch.distributed).pop("_functional_collectives", None)
sys.modules["torch.distributed._functional_collectives"] = None  # As in a build without distributed support.
model = Wan.model()
with sinksparse.apply(model, calibrated(Wan, model)) as run:
    Wan.call(model)
print(run.report().backend)
"""
    assert output_of(code) == "torch"


def test_openattn_runs_without_triton_diffusers_and_the_other_plugin():
    code = """
import sys
sys.modules["triton"] = sys.modules["diffusers"] = sys.modules["sinksparse_plugin"] = None
import openattn_plugin as openattn
from tests.openattn.tiny import generate, llama, tokens
model = llama()
with openattn.apply(model, budget=0.1) as run:
    generate(model, tokens(300))
print(run.report().backend)
"""
    assert output_of(code) == "torch"


def test_the_commands_start_without_torch_and_diffusers_is_extended_when_it_loads():
    code = """
import sys
import openattn_plugin.cli.app, sinksparse_plugin.cli.app
print("torch" in sys.modules)
from diffusers import WanPipeline
print(hasattr(WanPipeline, "set_attn_processor"))
"""
    assert output_of(code).split() == ["False", "True"]


# From the lowest up. A module imports only from its own layer and those before it, and from the core.
LAYERS = {
    "sparseattn_core": ["*", "block_sparse.kernels", "block_sparse"],
    "sinksparse_plugin": [
        "small_models",
        "kernels",
        "masks settings",
        "selection",
        "attention",
        "calibration",
        "integrations",
        "cli",
        "*",
    ],
    "openattn_plugin": [
        "kernels",
        "settings",
        "cluster_index",
        "kv_cache prefill",
        "attention",
        "integrations",
        "cli",
        "*",
    ],
}
FRAMEWORKS = {"diffusers", "transformers", "peft", "comfy", "vllm"}


def import_graph():
    """Each module's imports, wherever in the file they are, and even if only for type checking."""
    root = Path(__file__).parents[1]
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for package in LAYERS
        for file in (root / package).rglob("*.py")
    }
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                graph[name] |= {
                    x if (x := f"{node.module}.{alias.name}") in files else node.module for alias in node.names
                }
    return graph


def layer_of(module):
    package, _, rest = module.partition(".")
    places = {name: n for n, names in enumerate(LAYERS[package]) for name in names.split()}
    return package, next((n for name, n in places.items() if f"{rest}.".startswith(f"{name}.")), places["*"])


def test_imports_point_down_the_layers_and_never_in_a_circle():
    graph = import_graph()
    for module, others in graph.items():
        package, height = layer_of(module)
        for other in others & graph.keys():
            other_package, other_height = layer_of(other)
            assert other_height <= height if other_package == package else other_package == "sparseattn_core", (
                module,
                other,
            )
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph) > 100  # It raises on a cycle.


def test_the_engines_import_no_framework():
    graph = import_graph()
    engines = [name for name in graph if not {"integrations", "cli", "__main__"} & set(name.split(".")[1:2])]
    assert [(name, other) for name in engines for other in graph[name] if other.partition(".")[0] in FRAMEWORKS] == []
    code = f"""
import importlib, sys
sys.modules.update(dict.fromkeys({sorted(FRAMEWORKS)}))
print(len([importlib.import_module(name) for name in {[name for name in engines if ".kernels." not in name]}]))
"""
    assert int(output_of(code)) > 70


def test_the_benchmarks_import():
    names = [f"benchmarks.{file.stem}" for file in (Path(__file__).parents[1] / "benchmarks").glob("*.py")]
    code = f"""
import importlib, sys
sys.modules["comfy_kitchen"] = sys  # The peers' package is not installed.
print(len(list(map(importlib.import_module, {names}))))
"""
    assert int(output_of(code)) > 8
