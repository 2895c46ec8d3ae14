"""The set-ups that only a GPU has: whole calls on the kernels, offloading to the host, and the largest size."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import openattn_plugin as openattn
from openattn_plugin.cluster_index.usage import new_usage
from tests.openattn.synthetic import Decoder
from tests.openattn.tiny import forced, generate, llama, tokens, with_cache
from tests.support import DEVICE, error, needs_gpu, needs_large_gpu

pytestmark = needs_gpu


def small():
    return llama(head_dim=64, initializer_range=0.1).to(DEVICE, torch.half)


def test_each_row_of_a_padded_batch_is_as_if_alone_through_a_long_answer():
    model, prompts = small(), tokens(500, 3).to(DEVICE)
    mask, options = (torch.arange(500) >= torch.tensor([[0], [211], [499]])).to(DEVICE), {"logits_processor": [forced]}
    with openattn.apply(model, budget=0.2) as run:
        output = model.generate(
            prompts,
            attention_mask=mask.long(),
            max_new_tokens=700,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
    assert (run.report().backend, run.report().replayed_steps > 680) == ("triton", True)
    for logits, text, valid_mask in zip(torch.stack(output.logits, 1), output.sequences, mask, strict=True):
        prompt, answer = text[None, :500][:, valid_mask], text[None, 500:-1]
        with openattn.apply(model, budget=0.2, sparse_questions=True):
            alone = model(answer, **with_cache(model, openattn.index(model, prompt))).logits[0]
        dense = model(torch.cat([prompt, answer], 1)).logits[0, -699:]
        assert error(logits[1:], dense) < 1.2 * error(alone, dense)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_index_follows_beams_copies_and_crops(preset):
    model, text = small(), tokens(640).to(DEVICE)

    def decode(cache, start):
        return torch.cat([model(text[:, n, None], **with_cache(model, cache)).logits for n in range(start, 640)], 1)

    with openattn.apply(model, budget=0.1, preset=preset) as run:
        options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12, "length_penalty": 0.0}
        beams = model.generate(text[:, :600], **options, output_scores=True, return_dict_in_generate=True)
        cache = openattn.index(model, text[:, :600])
        duplicate, expected = copy.deepcopy(cache), decode(cache, 600)
        assert torch.equal(decode(duplicate, 600), expected)
        cache.crop(-25)
        assert error(decode(cache, 615), expected[:, 15:]) < 0.02
        for sequence, score in zip(beams.sequences, beams.sequences_scores, strict=True):
            own = with_cache(model, openattn.OpenAttentionCache())
            steps = [sequence[None, :600], *sequence[600:-1, None, None]]
            logits = torch.cat([model(step, **own).logits[:, -1].float() for step in steps])
            assert logits.log_softmax(-1).gather(1, sequence[600:, None]).sum().item() == pytest.approx(
                score.item(), abs=0.1
            )
    assert run.report().backend == "triton"


def test_a_layer_that_is_offloaded_to_the_host_has_its_index_on_the_gpu(tmp_path):
    model, prompt = small(), tokens(640).to(DEVICE)
    model.save_pretrained(tmp_path)
    kept = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    spread = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=dict.fromkeys(kept, 0) | {"model.layers.1": "cpu"}
    )
    with openattn.apply(model, budget=0.1, compile=False), openattn.apply(spread, budget=0.1) as run:
        openattn.index(spread, prompt[0, :600]).save(tmp_path / "index")
        found, expected = (
            generate(
                own, prompt, cache=openattn.OpenAttentionCache.load(tmp_path / "index", own), logits_processor=[forced]
            )
            for own in (spread, model)
        )
    assert error(found, expected) < 0.01
    assert (run.report().backend, run.report().sparse_calls) == ("triton", 10)


@needs_large_gpu
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_no_index_overflows_at_a_million_tokens(preset):
    """The last head's rows are over 2³¹ elements from the first. Each head has one row that its queries look for."""
    rows, like = 2**20 + 37, {"device": DEVICE, "dtype": torch.bfloat16}
    centres, clump = torch.randn(2, 2, 8, 300, 128, **like), torch.randint(300, [rows], device=DEVICE)
    k, v = (own[:, :, clump].add_(torch.randn(2, 8, rows, 128, **like), alpha=0.5) for own in centres)
    wanted = torch.randn(2, 8, 128, **like)
    k[:, :, rows - 1000] = 3 * wanted
    queries = [x.repeat_interleave(4, 1)[:, :, None].expand(-1, -1, rows, -1) for x in (wanted, wanted.roll(1, -1) * 2)]
    decoder = Decoder(queries[0], k, v, rows - 14, 0.01, "triton", preset=preset)
    for _ in range(12):  # So that new rows have joined.
        found = decoder.step()
    assert error(found, v[:, :, rows - 1000].repeat_interleave(4, 1)) < 0.01

    decoder.q = queries[1]
    found, decoder.backend = decoder.step(), "torch"
    expected = decoder.decode(decoder.query, decoder.scale, new_usage(decoder.q))
    assert (found - expected).norm(dim=-1).div(expected.norm(dim=-1)).max() < 0.03  # In every head.

    from openattn_plugin.kernels.dense import dense_step_triton

    q, new_token, batch = decoder.query, (k[:, :, -1].contiguous(), v[:, :, -1].contiguous()), decoder.batch(rows)
    found = dense_step_triton(q, new_token, decoder.scale, decoder.storage.view, batch.seq_lens, batch.valid_mask)
    expected = (k[-1, -1].float() @ q[-1, -1].float() * decoder.scale).softmax(0) @ v[-1, -1].float()
    assert error(found[-1, -1], expected) < 0.01
