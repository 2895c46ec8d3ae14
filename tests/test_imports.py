"""Each case needs a process of its own, since imports can't be undone."""

import subprocess
import sys


def output_of(code):
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def test_sinksparse_runs_without_triton_and_without_the_other_plugin():
    code = """
import sys
sys.modules["triton"] = sys.modules["openattn_plugin"] = None
from tests.sinksparse.tiny import Wan, calibrated, sinksparse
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
