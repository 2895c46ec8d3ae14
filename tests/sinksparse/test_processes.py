"""Two CPU processes stand in for two GPUs."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig

import sinksparse_plugin as sinksparse
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.cli.app import main
from sinksparse_plugin.integrations.diffusers.parallel import Exchange
from tests.sinksparse.families import built, flux
from tests.sinksparse.tiny import Wan, calibrated, hook_count
from tests.support import error, in_two_processes, run_command


def check_context_parallelism():
    torch.manual_seed(0)
    alone = Wan.model()
    masks = calibrated(Wan, alone)
    with sinksparse.apply(alone, masks):
        expected = Wan.call(alone)
    for is_before in (True, False):
        model, config = copy.deepcopy(alone), ContextParallelConfig(ulysses_degree=2)
        if is_before:
            model.enable_parallelism(config=config)
        with sinksparse.apply(model, masks) as run:
            if not is_before:
                model.enable_parallelism(config=config)
                model.compile_repeated_blocks(backend="aot_eager")
            assert error(Wan.call(model), expected) < 1e-5
        assert run.report().sparse_calls == 2
        with torch.compiler.set_stance("force_eager"):
            assert error(Wan.call(model), Wan.call(alone)) < 1e-5
    selecting = partial(sinksparse.apply, density=0.3, block_size=16)
    with torch.compiler.set_stance("force_eager"), selecting(alone), selecting(model):
        assert error(Wan.call(model), Wan.call(alone)) < 1e-5
    with pytest.raises(ValueError, match="Calibration can't run under context parallelism"):
        calibrated(Wan, model)

    with sinksparse.apply(alone, masks):
        alone.enable_parallelism(config=ContextParallelConfig(ring_degree=2))
        with pytest.raises(ValueError, match="Ring attention"):
            Wan.call(alone)
    with pytest.raises(ValueError, match="Ring attention"):
        sinksparse.apply(alone, masks)
    assert hook_count(alone) == 0


def check_interception_under_context_parallelism():
    torch.manual_seed(0)
    model, call = built(flux, text_len=10)
    stock = call()
    model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))
    for density, least, most in ((1 - 1e-9, 0, 1e-6), (0.2, 1e-4, 0.1)):
        with sinksparse.apply(model, density=density, block_size=8) as run:
            assert least <= error(call(), stock) < most
        assert run.report().sparse_calls == 2


def check_unequal_shares():
    """diffusers can't gather them over gloo, so the exchange is tested alone."""
    whole, exchange = torch.arange(2 * 7 * 3 * 4.0).view(2, 7, 3, 4), Exchange(dist.group.WORLD, tokens=7, heads=3)
    own = whole.tensor_split(2, dim=1)[dist.get_rank()].clone().requires_grad_()
    cos = torch.ones(1, own.shape[1], 2)
    gathered = exchange.gather_tokens(Projections(own, own, own, cos, 0 * cos, None, None, 0.0))
    assert torch.equal(gathered.q, whole[:, :, exchange.local_heads])
    assert torch.equal(back := exchange.gather_heads(gathered.v), own)
    assert torch.equal(torch.autograd.grad(back, own, own.detach())[0], own)


def test_ulysses_gives_the_one_process_result_and_ring_attention_is_refused():
    in_two_processes("tests.sinksparse.test_processes")


def test_calibration_over_two_processes_gives_the_one_process_masks(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a cat\na retina\na rocket\n")
    size = ["--height", 64, "--width", 96, "--frames", 5, "--steps", 3, "--block-size", 16, "--device", "cpu"]
    command = ["calibrate", "--model", "small-wan", *size, "--prompts", prompts, "--checks", 0, "--out"]
    assert run_command(main, *command, tmp_path / "one") == 0
    in_two_processes("sinksparse_plugin", *command, tmp_path / "two")
    one, two = (sinksparse.Masks.load(tmp_path / name) for name in ("one", "two"))
    assert one.header == two.header
    assert torch.equal(one.bits[0], two.bits[0])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["one", "prompts.txt", "two"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it.
        check_context_parallelism()
        check_interception_under_context_parallelism()
    check_unequal_shares()
    dist.destroy_process_group()
