"""How many bits attention and the linear layers get."""

from types import SimpleNamespace

import pytest
import torch

import sinksparse_plugin as sinksparse
from sinksparse_plugin.cli.app import main
from sinksparse_plugin.integrations.diffusers.fp8_linear import block_linears, with_cheap_gelu
from sinksparse_plugin.selection.attention import selection_pattern
from sparseattn_core.block_sparse import auto_precision
from tests.sinksparse.tiny import Wan, ZImage, calibrated
from tests.support import error, run_command


@pytest.mark.parametrize(
    ("capability", "gain", "density", "expected"),
    [
        ((8, 6), 1.4, 0.15, (True, False)),
        ((8, 9), 2.0, 0.15, (True, True)),
        ((9, 0), 1.2, 0.3002, (True, False)),
        ((12, 0), 2.0, 0.15, (True, True)),
        ((9, 0), 1.02, 0.15, (False, False)),
        ((8, 9), 2.0, 0.9, (False, False)),
    ],
)
def test_auto_rounds_what_a_card_multiplies_faster_and_times_it_once(monkeypatch, capability, gain, density, expected):
    pytest.importorskip("triton")
    from sparseattn_core.block_sparse.kernels import tiles, trials

    timings, like = [], SimpleNamespace(is_cuda=True, device=object(), dtype=torch.bfloat16, shape=[128])
    monkeypatch.setattr(tiles, "_capability", lambda device: capability)
    monkeypatch.setattr(trials, "gain_of_8_bits", lambda *arguments: timings.append(arguments) or gain)
    for _ in range(2):
        chosen = auto_precision.with_precision_chosen(selection_pattern(128), like, "triton", density)
        assert (chosen.rounds_keys, chosen.rounds_values) == expected
    assert len(timings) == (density < 0.9)


def test_a_later_process_finds_the_first_ones_timing(monkeypatch, tmp_path):
    trials, gains = pytest.importorskip("sparseattn_core.block_sparse.kernels.trials"), iter([1.25, 0.5, 2.0])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(trials, "_time_gain", lambda *arguments: next(gains))
    asked = [("one card", 128), ("one card", 64), ("one card", 128), ("another", 128)]
    assert [trials.gain_of_8_bits(*arguments) for arguments in asked] == [1.25, 0.5, 1.25, 2.0]


@pytest.mark.parametrize("has_masks", [False, True])
def test_each_option_rounds_more_than_the_last_and_auto_nothing_on_the_pytorch_path(has_masks):
    model, outputs, counts = Wan.model(), [], []
    method = {"masks": calibrated(Wan, model)} if has_masks else {"density": 0.5, "block_size": 16}
    for options in ({"precision": "16bit"}, {}, {"int8_qk": False}, {"int8_qk": True}, {"precision": "8bit"}):
        with sinksparse.apply(model, **method, **options, dense_layers=[1]) as run:
            outputs.append(Wan.call(model))
        counts.append(run.report().eight_bit_calls)
    errors = [error(x, outputs[0]) for x in outputs]
    assert errors[1] == errors[2] == 0 < errors[3] < errors[4] < 0.01
    assert counts == [0, 0, 0, 1, 1]
    assert "1 sparse: products were in 8 bits" in str(run.report())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, "auto"), ({"preset": "paper"}, "16bit"), ({"int8_qk": False}, "16bit"), ({"int8_qk": True}, "16bit")],
)
def test_only_default_masks_that_say_nothing_of_int8_leave_the_choice_to_the_card(overrides, expected):
    assert sinksparse.Settings.from_preset(**overrides).precision == expected


@pytest.mark.parametrize(
    ("options", "message"), [({"precision": "4bit"}, "precision"), ({"precision": "8bit", "int8_qk": True}, "only one")]
)
def test_a_bad_precision_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sinksparse.apply(Wan.model(), **options)


def test_fp8_takes_the_blocks_linear_layers_and_leaves_embeddings_modulations_and_loras():
    model = Wan.model(layers=1)
    model.add_adapter(pytest.importorskip("peft").LoraConfig(r=16, target_modules=["to_q"]))
    attention = [f"attn{n}.{x}" for n in (1, 2) for x in ("to_q.base_layer", "to_k", "to_v", "to_out.0")]
    assert block_linears(model) == [f"blocks.0.{name}" for name in (*attention, "ffn.net.0.proj", "ffn.net.2")]
    names = block_linears(ZImage.model(head_dim=24, layers=1))
    assert {name.split(".")[0] for name in names} == {"noise_refiner", "context_refiner", "layers"}
    assert {name.split(".")[2] for name in names} == {"attention", "feed_forward"}


def test_the_compiled_gelu_is_the_same_function():
    torch.compiler.reset()
    activation, x = Wan.model().blocks[0].ffn.net[0], torch.linspace(-60, 60, 32 * 99).view(-1, 32)
    expected = activation(x)
    with_cheap_gelu(activation)
    torch.testing.assert_close(torch.compile(activation, backend="eager", fullgraph=True)(x), expected)


def test_fp8_linear_layers_are_refused_on_a_cpu_before_anything_loads(tmp_path, capsys):
    arguments = "--model", "nowhere", "--prompt", "a cat", "--out", tmp_path / "x.gif", "--device", "cpu"
    assert run_command(main, "generate", *arguments, "--fp8-linear") == 1
    assert "need an NVIDIA Ada, Hopper or Blackwell GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--prompt", "a cat", "--precision", "8bit", "--no-int8-qk"], "only one of precision"),
        (["calibrate", "--precision", "16bit", "--int8-qk"], "only one of precision"),
        (["calibrate", "--add", "--precision", "8bit"], "keeps its precision"),
    ],
)
def test_options_that_could_not_be_honoured_are_refused_before_anything_loads(tmp_path, capsys, arguments, message):
    calibrated(Wan, Wan.model()).save(out := tmp_path / "out")
    assert run_command(main, *arguments, "--model", "nowhere", "--out", out) == 1
    assert message in capsys.readouterr().err


def test_the_operator_rounds_as_it_is_told():
    q, k, v = torch.randn(3, 1, 1, 200, 16)
    wide, int8, fp8 = (
        sinksparse.sparse_attention(q, k, v, 0.9, block_size=16, **x)
        for x in ({}, {"int8_qk": True}, {"precision": "8bit"})
    )
    assert 0 < error(int8, wide) < 0.015 < error(fp8, wide) < 0.05
