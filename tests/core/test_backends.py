"""The choice of back end on machines that the tests don't have."""

from types import SimpleNamespace

import pytest
import torch

from sparseattn_core import backends


@pytest.mark.parametrize(
    ("device", "capability", "has_triton", "reason"),
    [
        *(("cuda:1", capability, True, None) for capability in [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)]),
        ("cuda:1", (7, 5), True, "not an NVIDIA Ampere or later"),
        ("cuda:1", (9, 0), False, "Triton is not installed"),
        ("mps", None, True, "the device is mps"),
    ],
)
def test_the_tensors_own_device_decides_and_the_reason_is_given(monkeypatch, device, capability, has_triton, reason):
    device = torch.device(device)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {device: capability}.__getitem__)
    monkeypatch.setattr(backends, "_HAS_TRITON", has_triton)
    q = SimpleNamespace(
        device=device, is_cuda=device.type == "cuda", dtype=torch.half, shape=[128], requires_grad=False
    )

    backend, found = backends.choose_backend("auto", q)

    assert (backend, found and found[-len(reason) :]) == ("torch" if reason else "triton", reason)
