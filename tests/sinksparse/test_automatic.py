"""`apply` with no masks."""

import copy

import peft
import pytest
import torch
from diffusers import FirstBlockCacheConfig

import sinksparse_plugin as sinksparse
from sinksparse_plugin.automatic import learner
from tests.sinksparse.pipelines import KINDS, wan
from tests.sinksparse.tiny import Wan, ZImage, hook_count
from tests.support import error

PROMPTS = ["a cat", "a rocket", "a retina", "an astronaut"]
OBSERVED = "the generation was observed, to make masks"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "sinksparse"


def pipeline(kind="text"):
    if kind == "z-image":
        pipe, inputs = ZImage.pipeline(), {"height": 32, "width": 32, "guidance_scale": 0.0, "output_type": "latent"}
        pipe.set_progress_bar_config(disable=True)

        def generate(prompt, **options):
            return pipe(prompt, generator=torch.Generator().manual_seed(0), **inputs, **options).images
    else:
        pipe, generate = wan(kind)
    steps = 10 if kind == "video" else 5
    return pipe, lambda prompt="a cat", **options: generate(prompt, **{"num_inference_steps": steps, **options})


def report_of(pipe, work, **options):
    with sinksparse.apply(pipe, **{"block_size": 16, "density": 0.6, **options}) as run:
        work()
    return run.report()


def learn(pipe, generate):
    report_of(pipe, lambda: list(map(generate, PROMPTS)))


@pytest.mark.parametrize("kind", [*KINDS, "z-image"])
def test_the_first_generations_are_stock_and_later_ones_sparse(kind, cache, caplog):
    pipe, generate = pipeline(kind)
    stock, attributes = generate(PROMPTS[0]), set(vars(pipe))
    with sinksparse.apply(pipe, block_size=16, density=0.6) as run:
        assert torch.equal(generate(PROMPTS[0]), stock)
        for prompt in PROMPTS[1:]:
            assert "sparse from the next" not in caplog.text
            generate(prompt)
        assert (run.report().sparse_calls, "sparse from the next" in caplog.text) == (0, True)
        assert 0 < error(generate(PROMPTS[0]), stock) < 0.1
    assert run.report().sparse_calls == run.report().dense_calls / 4
    assert [file.suffixes for file in cache.iterdir()] == [[".checked", ".safetensors"]]
    assert (set(vars(pipe)), hook_count(pipe.transformer)) == (attributes, 0)


def test_each_stage_outlives_its_run_and_a_damaged_file_is_made_again(cache):
    pipe, generate = pipeline()
    for prompt in PROMPTS:
        assert report_of(pipe, lambda prompt=prompt: generate(prompt)).sparse_calls == 0
    assert report_of(pipe, generate).dense_calls == 0
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert report_of(pipe, generate).dense_reasons.keys() == {OBSERVED}


def test_a_warm_up_an_interrupted_run_and_a_repeated_prompt_teach_nothing(cache):
    pipe, generate = pipeline()

    def interrupt(pipe, step, timestep, tensors):
        pipe._interrupt = step >= 2
        return tensors

    with sinksparse.apply(pipe, block_size=16) as run:
        generate(num_inference_steps=2)
        generate(callback_on_step_end=interrupt)
        with pytest.raises(ZeroDivisionError):
            generate(callback_on_step_end=lambda *_: 1 / 0)
        assert not list(cache.iterdir())
        for _ in range(5):
            generate()
    assert run.report().dense_reasons["masks need other prompts than those seen"] == 4 * 30
    assert [file.suffixes[0] for file in cache.iterdir()] == [".statistics"]


def test_the_cache_tells_apart_what_masks_depend_on():
    pipe, generate = pipeline()
    learn(pipe, generate)

    def is_sparse(work=generate, **options):
        return report_of(pipe, work, **options).sparse_calls > 0

    assert is_sparse(lambda: generate(guidance_scale=1.0, num_videos_per_prompt=2))
    assert not is_sparse(lambda: generate(height=80, width=48))
    assert not is_sparse(lambda: generate(num_inference_steps=6))
    assert not is_sparse(density=0.5)
    assert not is_sparse(preset="paper")
    assert not is_sparse(dense_layers=[0])
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=10))
    assert not is_sparse()
    pipe.transformer.disable_cache()
    pipe.transformer.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["ffn.net.2"]))
    assert not is_sparse()
    learn(pipe, generate)
    assert is_sparse()
    assert not is_sparse(lambda: generate(attention_kwargs={"scale": 0.5}))
    pipe.transformer.set_adapters("default", 0.5)
    assert not is_sparse()
    pipe.transformer.fuse_lora()
    pipe.transformer.unload_lora()
    assert not is_sparse()


def test_masks_that_fail_their_check_are_never_used(monkeypatch, caplog):
    monkeypatch.setattr(learner, "_MOST_ERROR", 1e-6)
    pipe, generate = pipeline()
    learn(pipe, generate)
    assert "stays dense" in caplog.text
    assert report_of(pipe, generate).dense_reasons.keys() == {"the masks failed their check"}


def test_a_full_disk_costs_no_generation(monkeypatch, caplog):
    def no_room(*arguments):
        raise OSError("No space left on device")

    pipe, generate = pipeline()
    stock = generate()
    monkeypatch.setattr("safetensors.torch.save_file", no_room)
    with sinksparse.apply(pipe, block_size=16) as run:
        assert all(torch.equal(generate(), stock) for _ in range(2))
    assert "No space left" in caplog.text
    assert run.report().dense_reasons[OBSERVED] == 30


def test_running_out_of_memory_while_observing_costs_no_generation(monkeypatch, caplog, cache):
    def no_room(*arguments):
        raise torch.OutOfMemoryError("no room")

    pipe, generate = pipeline()
    stock = generate()
    monkeypatch.setattr("sinksparse_plugin.calibration.observer.block_error", no_room)
    with sinksparse.apply(pipe):
        assert all(torch.equal(generate(), stock) for _ in range(2))
    assert (caplog.text.count("no room"), list(cache.iterdir())) == (1, [])


def test_a_pipeline_learns_beside_one_that_shares_its_transformer_and_its_copy_stays_stock():
    pipe, generate = pipeline()
    options = {"block_size": 16, "density": 0.6}
    with sinksparse.apply(pipe, **options) as run, sinksparse.apply(type(pipe).from_pipe(pipe), **options):
        for prompt in [*PROMPTS, "a cat"]:
            generate(prompt)
        duplicate = copy.deepcopy(pipe)
    assert run.report().sparse_calls > 0
    inputs = {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 5, "guidance_scale": 2.0}
    found = duplicate("a cat", generator=torch.Generator().manual_seed(0), output_type="latent", **inputs).frames
    torch.testing.assert_close(found, generate())


def test_a_transformer_that_is_replaced_is_restored_and_the_user_is_told(caplog):
    (pipe, generate), (other, _) = pipeline(), pipeline()
    first = pipe.transformer
    with sinksparse.apply(pipe):
        pipe.transformer = other.transformer
        generate()
    assert ("another transformer" in caplog.text, hook_count(first)) == (True, 0)


def test_compiled_blocks_learn_and_a_calibration_inside_the_run_sees_its_generations():
    torch.compiler.reset()
    pipe, generate = pipeline()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with sinksparse.apply(pipe, block_size=16, density=0.6) as run:
        for prompt in [*PROMPTS, "a cat"]:
            generate(prompt)
        with sinksparse.Calibration(pipe) as calibration:
            generate()
    assert (run.report().sparse_calls, len(calibration.masks().header.sets[0].phases)) == (30, 5)


def test_what_cannot_learn_is_refused_with_the_model_unchanged(tmp_path):
    pipe, _ = pipeline()
    (tmp_path / "file").touch()
    for target, options, message in (
        (Wan.model(), {}, "Calibration"),
        (pipe, {"density": 2}, "density"),
        (pipe, {"blocksize": 16}, "unknown key"),
        (pipe, {"cache_dir": tmp_path / "file"}, "Can't write"),
    ):
        with pytest.raises(ValueError, match=message):
            sinksparse.apply(target, **options)
    assert hook_count(pipe.transformer) == 0
