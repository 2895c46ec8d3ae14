"""Ways to damage an artifact: in its bytes, in a value of its header, or in a tensor."""

import json

import torch
from hypothesis import settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load, save

SEEDED = settings(max_examples=200, derandomize=True, database=None, deadline=None)
_VALUES = [None, 0, 1, -1, 3, 257, 2**31, 10**30, 0.5, -1e300, float("nan"), "", "flat", [], {}, True]
_TENSOR_CHANGES = [
    *(lambda x, fill=fill: torch.full(x.shape, fill).to(x.dtype) for fill in (0, -1, 255, float("nan"), float("inf"))),
    *(lambda x, dtype=dtype: x.to(dtype) for dtype in (torch.float16, torch.int64, torch.bool, torch.float8_e4m3fn)),
    lambda x: x[..., 1:],
    lambda x: x[None],
    lambda x: x.flip(-1),
    lambda x: None,
]


def _places(node):
    """Every container of a JSON value with each key of it. A long list's first items stand for the others."""
    for key in node if isinstance(node, dict) else range(min(len(node), 6)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


@st.composite
def _damaged(draw, path):
    """The bytes of the file at `path`, with one fault."""
    data, kind = path.read_bytes(), draw(st.sampled_from(["header", "header", "tensor", "tensor", "byte", "cut"]))
    if kind == "cut":
        return data[: draw(st.integers(0, len(data) - 1))]
    if kind == "byte":  # Before the tensors, where a change is to more than a number's value.
        place = draw(st.integers(0, 7 + int.from_bytes(data[:8], "little")))
        return data[:place] + bytes([draw(st.integers(0, 127))]) + data[place + 1 :]
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), load(data)
    if kind == "header":
        places = list(_places(header := json.loads(metadata["header"])))
        node, key = places[draw(st.integers(0, len(places) - 1))]
        node[key] = draw(st.sampled_from(_VALUES))
        metadata["header"] = json.dumps(header)
    else:
        name = draw(st.sampled_from(sorted(tensors)))
        tensors[name] = draw(st.sampled_from(_TENSOR_CHANGES))(tensors[name])
    return save({name: x.contiguous() for name, x in tensors.items() if x is not None}, metadata)


def damaged_copy(path, data, tmp_path_factory):
    """A file with one fault, drawn from hypothesis' `data`. Each example takes the place of the last."""
    copy = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    copy.write_bytes(data.draw(_damaged(path)))
    return copy
