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
import openattn_plugin.commands.app, sinksparse_plugin.commands.app
print("torch" in sys.modules)
from diffusers import WanPipeline
print(hasattr(WanPipeline, "set_attn_processor"))
"""
    assert output_of(code).split() == ["False", "True"]


def imports_at_run_time(node):
    if isinstance(node, ast.ImportFrom):
        yield node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_at_run_time(child)


def test_imports_point_one_way():
    root, graph = Path(__file__).parents[1], {}
    for file in (*root.glob("*_plugin/**/*.py"), *root.glob("sparseattn_core/*.py")):
        name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        graph[name] = set(imports_at_run_time(ast.parse(file.read_text(encoding="utf-8"))))

    def height(module):
        package, _, rest = module.partition(".")
        heights = {"kernels": 1, "ops": 2, "evaluation": 4, "timing": 4, "commands": 5, "__main__": 5}
        return heights.get(rest.partition(".")[0], 3) if package.endswith("_plugin") else 0

    assert [(own, other) for own, others in graph.items() for other in others if height(other) > height(own)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph) > 100  # It raises on a cycle.
