"""Where the kernels run, how their error is judged, and how a command is called."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
needs_large_gpu = pytest.mark.skipif(
    not ON_GPU or torch.cuda.get_device_properties().total_memory < 70e9, reason="needs a CUDA GPU with 80 GB"
)
# Triton's interpreter has no bfloat16 arithmetic.
KERNEL_DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]


def error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_as_good_as(found, eager, exact):
    """A kernel may be off from float64 by twice what eager arithmetic in the same precision is."""
    assert error(found, exact) <= 2 * error(eager, exact)
    assert (found.double() - exact).abs().max() <= 4 * (eager.double() - exact).abs().max()


def run_command(main, *arguments):
    """Runs a command's `main` in this process, and gives its exit code."""
    with mock.patch.object(sys, "argv", ["command", *map(str, arguments)]), pytest.raises(SystemExit) as end:
        main()
    return end.value.code


def in_two_processes(*arguments):
    """Runs `python -m ARGUMENTS` as two CPU processes of one gloo group. A failure in either fails the test."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*launch, "--nproc-per-node", "2", "-m", *map(str, arguments)], env=environment, check=True, timeout=600
    )
