"""The two-level index, read back row by row, and its attention from the definition."""

import itertools
import math

import torch

from openattn_plugin.cluster_index.two_level.pages import is_filled, page_records
from openattn_plugin.cluster_index.two_level.proxies import model_unread
from openattn_plugin.cluster_index.two_level.segments import Segments
from openattn_plugin.kernels.constants import FILL_BITS, OUTLIERS, PAGE_SIZE


def members(index, sequence, kv_head):
    """The slot, the position and the cluster of each member, in position order."""
    records = page_records(index.counts, index.num_pages)[0][sequence, kv_head].repeat_interleave(PAGE_SIZE)
    slots = is_filled(torch.arange(len(records), device=records.device) % PAGE_SIZE, records).nonzero()[:, 0]
    positions, order = index.positions[sequence, kv_head, slots].long().sort()
    return slots[order], positions, records[slots[order]] >> FILL_BITS


def decoded_keys(decoder, sequence, kv_head):
    """Each member's key as its code has it, and the size of a step in each coordinate."""
    index = decoder.index
    slots, _, labels = members(index, sequence, kv_head)
    codes = index.codes[sequence, kv_head, slots].long()
    steps = index.code_scales[sequence, kv_head, slots, None].double() / decoder.codebook.weights[sequence, kv_head]
    digits = torch.cat([codes % 16 - 7.5, codes // 16 + 0.5], dim=1)
    return index.summaries[sequence, kv_head, 0, labels].double() + digits * steps, steps


def assert_pages_are_true_to_their_rows(decoder):
    """Each member is in the pages and the summary of its nearest cluster, the outliers or its segment."""
    index, codebook, group = decoder.index, decoder.codebook, decoder.q.shape[1] // decoder.k.shape[1]
    rounding = max(2 * torch.finfo(decoder.k.dtype).eps, 1e-9)
    for sequence, layout in enumerate(decoder.layouts):
        old_rows = decoder.valid_mask[sequence, : decoder.length - layout.recent].nonzero()[layout.sink :, 0]
        for kv_head in range(decoder.k.shape[1]):
            _, positions, labels = members(index, sequence, kv_head)
            assert torch.equal(positions, old_rows)
            k, v = (x[positions] for x in decoder.rows_of(sequence, kv_head * group)[1:])
            keys, steps = decoded_keys(decoder, sequence, kv_head)
            assert ((keys - k).abs() <= 0.55 * steps + 1e-6).all()
            centres, *summary = index.summaries[sequence, kv_head].double()
            for cluster, count in enumerate(index.counts[sequence, kv_head].tolist()):
                own_k, own_v = k[labels == cluster], v[labels == cluster]
                assert count == len(own_k)
                expected = [own_k.mean(0), own_k.std(0, correction=0), own_v.mean(0)] if count else []
                for found, value in zip(summary, expected, strict=False):
                    torch.testing.assert_close(found[cluster], value, rtol=rounding, atol=3e-3)
            if layout.num_clusters:
                weights, directions = (x[sequence, kv_head].double() for x in (codebook.weights, codebook.directions))
                metric = torch.cat([weights.sqrt().diag(), directions], dim=1)
                fitted = layout.fitted_len - layout.sink - layout.recent
                segments = torch.arange(len(k[fitted:]), device=k.device) // Segments.of(layout).segment_len
                assert torch.equal(labels[fitted:], layout.num_clusters + segments)
                k, labels = k[:fitted], labels[:fitted]
                least, nearest = torch.cdist(k @ metric, centres[1 : layout.num_clusters] @ metric).min(1)
                is_near = least.square() <= codebook.reaches[sequence, kv_head, nearest + 1]
                assert (labels != (nearest + 1).where(is_near, OUTLIERS)).float().mean() < 0.003  # The odd near tie.


def with_proxies(decoder, read):
    """Dense attention with its proxy's logit for each token outside `read[sequence][kv_head]`, plus the lean."""
    out, index = torch.zeros_like(decoder.query, dtype=torch.float64), decoder.index
    group, batch = decoder.q.shape[1] // decoder.k.shape[1], decoder.state[1]
    for sequence, kv_head in itertools.product(range(len(out)), range(decoder.k.shape[1])):
        heads, exact = range(kv_head * group, (kv_head + 1) * group), read[sequence][kv_head].long()
        q = torch.stack([decoder.rows_of(sequence, head)[0] for head in heads])
        _, k, v = decoder.rows_of(sequence, heads[0])
        (_, positions, labels), counts = members(index, sequence, kv_head), index.counts[sequence, kv_head]
        _, means, deviations, _ = index.summaries[sequence, kv_head].double()
        means, spreads, logits = q @ means.T, (q.square() @ deviations.square().T).sqrt(), q @ k.T

        fixed = index.fixed_positions(batch)[sequence, 0]
        fixed, in_clusters = fixed[fixed >= 0], means[:, labels].logsumexp(1)
        normalisers = torch.logaddexp(logits[:, fixed].logsumexp(1), in_clusters)
        allowed = (len(fixed) + len(labels)) * decoder.layouts[sequence].millionths // 10**6 - len(fixed)
        allowance = max(allowed - math.ceil(1.5 * index.used_clusters[sequence, kv_head].item()), 1)
        cutoff = ((in_clusters - normalisers).exp().max() / 2 / allowance).clamp(min=batch.least_weight).log()
        proxies, leans = model_unread(means[None], spreads[None], counts[None, None], (normalisers + cutoff)[:, None])
        proxies, leans = (x.reshape(means.shape)[:, labels] for x in (proxies, leans))

        stand_ins = torch.full_like(logits, -torch.inf)
        stand_ins[:, positions] = proxies if decoder.settings.proxies else -torch.inf
        stand_ins[:, exact] = logits[:, exact]
        out[sequence, heads] = stand_ins.softmax(1).nan_to_num() @ v
        if decoder.settings.proxies:
            covariance = index.covariances[sequence, kv_head].double() * index.covariance_scales[sequence, kv_head]
            lean = ((proxies - stand_ins.logsumexp(1, keepdim=True)).exp() * leans).sum(1, keepdim=True)
            out[sequence, heads] += lean * (q @ covariance.T)
    return out
