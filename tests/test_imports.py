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


def test_the_commands_start_without_torch_and_diffusers_is_extended_when_it_loads():
    code = """
import sys
import sinksparse_plugin.commands.app
print("torch" in sys.modules)
from diffusers import WanPipeline
print(hasattr(WanPipeline, "set_attn_processor"))
"""
    assert output_of(code).split() == ["False", "True"]
