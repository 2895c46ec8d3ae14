"""Triton launches on the current GPU, so each launch must first make its tensors' GPU the current one."""

from contextlib import contextmanager

import pytest
import torch

import sinksparse_plugin as sinksparse
from tests.openattn.synthetic import Decoder
from tests.sinksparse.tiny import Wan, calibrated
from tests.support import DEVICE

triton = pytest.importorskip("triton")


@pytest.fixture
def launches(monkeypatch):
    """For each launch, whether a tensor's device had been made the current one."""
    seen, entered, with_grid = [], [], triton.KernelInterface.__getitem__

    @contextmanager
    def device_of(tensor):
        entered.append(tensor.device)
        yield
        entered.pop()

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(
        triton.KernelInterface,
        "__getitem__",
        lambda kernel, grid: seen.append(bool(entered)) or with_grid(kernel, grid),
    )
    return seen


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_sinksparse(launches, preset):
    model = Wan.model(head_dim=64, layers=1).to(DEVICE, torch.half)
    masks = calibrated(Wan, model, preset=preset, block_size=64, backend="triton", int8_qk=True)
    with sinksparse.apply(model, masks, backend="triton"):
        Wan.call(model)
    assert set(launches) == {True}


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_openattn(launches, preset):
    options = {"backend": "triton", "preset": preset, "lloyd_rounds": 1}
    decoder = Decoder.random(202, 200, 0.1, 1, 1, 1, 64, (DEVICE, torch.half), **options)
    decoder.step(), decoder.step()
    assert set(launches) == {True}
