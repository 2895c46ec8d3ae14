import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.cluster_index.rope import Rotation, rotate, rotate_moment
from openattn_plugin.cluster_index.subspace import iterate_subspace
from tests.openattn.synthetic import Decoder
from tests.support import error

ROTARY = LlamaRotaryEmbedding(LlamaConfig(hidden_size=16, num_attention_heads=1))


def test_rotation_is_llamas():
    x, positions = torch.randn(1, 2, 5, 16), torch.tensor([[0, 1, 70, 500, 9000]])
    expected, _ = apply_rotary_pos_emb(x, x, *ROTARY(x, positions))
    torch.testing.assert_close(rotate(x, positions, Rotation(ROTARY.inv_freq)), expected)


def test_a_moment_turns_as_its_vectors_do():
    x, positions = torch.randn(40, 16) + 1, torch.arange(100_000, 100_030)
    turned = rotate(x[:, None], positions, Rotation(ROTARY.inv_freq)).flatten(0, 1)
    torch.testing.assert_close(
        rotate_moment(x.T @ x / 40, positions, Rotation(ROTARY.inv_freq)), turned.T @ turned / 1200
    )


@pytest.mark.parametrize("chunks", [[256], [236, 19, 1]])
def test_the_geometry_is_half_the_static_moment_and_half_that_of_the_last_32_real_queries(chunks):
    plain, valid_mask = torch.randn(1, 2, 256, 16) + 1, torch.arange(256)[None] >= 128
    positions = valid_mask.cumsum(-1) - 1
    q = rotate(plain, positions[:, None], Rotation(ROTARY.inv_freq)).masked_fill(~valid_mask[..., None], torch.nan)
    memory, start = QueryMemory.empty(q), 0
    for end in torch.tensor(chunks).cumsum(0).tolist():
        memory = memory.with_queries(
            q[:, :, start:end], positions[:, start:end], valid_mask[:, :end], Rotation(ROTARY.inv_freq)
        )
        start = end
    static, question = plain[0, :, 128:].mT @ plain[0, :, 128:] / 128, q[0, :, -32:].mT @ q[0, :, -32:] / 32
    expected = (rotate_moment(static, torch.arange(128, 640), Rotation(ROTARY.inv_freq)) + question) / 2
    assert error(memory.geometry(0, 128, Rotation(ROTARY.inv_freq)), expected) < 0.02  # From a sample.
    memory.moment_sum = 128 * static[None]
    assert error(memory.geometry(0, 128, Rotation(ROTARY.inv_freq)), expected) < 1e-5


def test_projected_distances_are_query_weighted_distances_at_full_rank():
    decoder = Decoder.random(301, 300, 0.2, size=16)
    decoder.step()
    points = decoder.codebook.points(1, decoder.k[1, :, :2])
    gaps = (decoder.k[1, :, 0] - decoder.k[1, :, 1]).repeat_interleave(2, dim=0)
    moments = decoder.queries.geometry(1, 300, decoder.rotation)
    expected = torch.einsum("hi,hij,hj->h", gaps, moments, gaps)
    torch.testing.assert_close((points[:, 0] - points[:, 1]).square().sum(-1), expected, rtol=1e-5, atol=0)


def test_codes_are_within_half_a_step():
    decoder = Decoder.random(301, 300, 0.2, size=64)
    decoder.step()
    codebook, fitted = decoder.codebook, slice(1, 299)
    in_steps = (decoder.k @ codebook.basis - codebook.code_offset[:, :, None]) / codebook.code_step[:, :, None]
    codes = decoder.index.codes[:, :, fitted]
    assert (codes - in_steps[:, :, fitted]).abs().max() <= 0.5
    assert (codes.amax(2) == 127).all()


@pytest.mark.parametrize("samples", [1000, 3, 0])
def test_subspace_iteration_finds_the_leading_pairs_even_of_a_singular_moment(samples):
    queries = torch.randn(4, samples, 128, dtype=torch.float64) / torch.arange(1, 129).sqrt()
    queries = queries @ torch.linalg.qr(torch.randn(128, 128, dtype=torch.float64)).Q
    moments = queries.mT @ queries
    (values, vectors), exact = iterate_subspace(moments, 32), torch.linalg.eigvalsh(moments)
    torch.testing.assert_close(
        vectors.mT @ vectors, torch.eye(32, dtype=torch.float64).expand(4, -1, -1), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(values[:, -16:], exact[:, -16:], rtol=1e-3, atol=1e-6)
    assert (values.sum(-1) >= 0.998 * exact[:, -32:].sum(-1)).all()
    torch.testing.assert_close(iterate_subspace(moments, 4)[0][:, -4:], exact[:, -4:], rtol=1e-3, atol=1e-6)
