"""The node, against ComfyUI's calling convention."""

import copy
from types import SimpleNamespace

import pytest
import torch

from sinksparse_plugin import sparse_attention
from sinksparse_plugin.integrations.comfyui import NODE_CLASS_MAPPINGS

Node, OVERRIDE = NODE_CLASS_MAPPINGS["SinkSparse"], "optimized_attention_override"


class Model:
    def __init__(self, **transformer_options):
        self.model_options = {"transformer_options": transformer_options}

    def clone(self):
        return copy.deepcopy(self)

    def get_model_object(self, name):
        return {"model_sampling": SimpleNamespace(percent_to_sigma=lambda percent: 1 - percent)}[name]


def stock(*args, **kwargs):
    return "stock", args, kwargs


def override(model=None, **inputs):
    defaults = {name: kind[1]["default"] for name, kind in Node.INPUT_TYPES()["required"].items() if name != "model"}
    (patched,) = getattr(Node(), Node.FUNCTION)(model=model or Model(), **defaults | inputs)
    return patched.model_options["transformer_options"][OVERRIDE]


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
def test_each_layout_gives_sparse_attention_with_the_padding_unseen(skip_reshape, skip_output_reshape):
    inputs, key_mask = torch.randn(3, 2, 3, 1100, 8), torch.arange(1100) < torch.tensor([[1100], [500]])
    expected = sparse_attention(*inputs, 0.3, key_mask=key_mask)
    layouts = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    inputs = inputs if skip_reshape else inputs.transpose(2, 3).flatten(3)
    found = override(density=0.3)(
        stock, *inputs, heads=3, mask=key_mask[:, None].log(), transformer_options={}, **layouts
    )
    torch.testing.assert_close(found, expected if skip_output_reshape else expected.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("num_queries", "num_keys", "mask"),
    [(1100, 77, None), (1024, 1024, None), (1100, 1200, None), (1100, 1100, torch.ones(1100, 1100).tril().log())],
)
def test_cross_short_and_causal_attention_go_on_unchanged_and_through_an_earlier_override(num_queries, num_keys, mask):
    args = torch.randn(1, num_queries, 16), *torch.randn(2, 1, num_keys, 16), 2, mask
    assert override()(stock, *args, other=1) == ("stock", args, {"other": 1})
    model = Model(**{OVERRIDE: (earlier := lambda function, *args: ("earlier", function))})
    assert override(model)(stock, *args) == ("earlier", stock)
    assert model.model_options["transformer_options"][OVERRIDE] is earlier


def test_only_the_steps_in_the_range_are_sparse():
    attend, inputs = override(start_percent=0.2, end_percent=0.7), torch.randn(3, 1, 1100, 16)
    steps = [attend(stock, *inputs, 2, transformer_options={"sigmas": torch.tensor([x])}) for x in (0.9, 0.7, 0.4, 0.1)]
    assert list(map(torch.is_tensor, steps)) == [False, True, True, False]
    with pytest.raises(ValueError, match="above end_percent"):
        override(start_percent=0.8, end_percent=0.7)
