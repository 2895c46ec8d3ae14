"""One cache layer, driven without a model."""

import torch

from openattn_plugin.cli.timing.layer import SingleLayer
from openattn_plugin.cluster_index.rope import NO_ROTATION
from openattn_plugin.cluster_index.usage import new_usage
from openattn_plugin.settings import Settings


def clumpy(batch, heads, rows, size, clumps=12):
    """Rows round a few centres, some far more common than others."""
    centres = 1.5 * torch.randn(batch, heads, clumps, size)
    choice = (torch.rand(batch, heads, rows) ** 3 * clumps).long()
    return centres.gather(2, choice[..., None].expand(-1, -1, -1, size)) + 0.6 * torch.randn(batch, heads, rows, size)


def large_activations(length, batch=1):
    """q, k and v whose squares and sums overflow float16, with logits of an ordinary size."""
    q, k, v = torch.randn(batch, 1, length, 64), clumpy(batch, 1, length, 64), torch.randn(batch, 1, length, 64)
    return q / 2000, 2000 * k, 5000 * v + 2500


class Decoder(SingleLayer):
    """Prefills the first `prompt` tokens of q, k and v, and decodes the others one by one."""

    def __init__(self, q, k, v, prompt, budget, backend="torch", valid_mask=None, rotation=NO_ROTATION, **settings):
        self.q, self.k, self.v, self.scale, self.usage = q, k, v, k.shape[-1] ** -0.5, new_usage(q)
        super().__init__(
            (q[:, :, :prompt], k[:, :, :prompt], v[:, :, :prompt]),
            torch.ones_like(k[:, 0, :, 0], dtype=torch.bool) if valid_mask is None else valid_mask.to(k.device),
            rotation,
            budget,
            Settings.from_preset(**{"preset": "paper", **settings}),
            backend,
        )

    @classmethod
    def random(cls, rows, prompt, budget, batch=2, kv_heads=2, group=2, size=16, to=(torch.float64,), **options):
        q = torch.randn(batch, kv_heads * group, rows, size) + torch.randn(batch, kv_heads * group, 1, size)
        k, v = clumpy(batch, kv_heads, rows, size), torch.randn(batch, kv_heads, rows, size) + 0.5
        return cls(q.to(*to), k.to(*to), v.to(*to), prompt, budget, **options)

    @property
    def index(self):
        return self.clusters.index

    @property
    def codebook(self):
        return self.clusters.fit.codebook

    @property
    def layouts(self):
        return self.clusters.fit.layouts

    @property
    def state(self):
        """The view and the batch of the last step."""
        return self.storage.view, self.batch(self.length)

    @property
    def query(self):
        return self.q[:, :, self.length - 1].contiguous()

    def step(self):
        new = slice(self.length, self.length + 1)
        self.append(self.k[:, :, new], self.v[:, :, new])
        return self.decode(self.query, self.scale, self.usage)

    def rows_of(self, sequence, head):
        """The scaled query, and the keys and values, of one head in float64."""
        kv_head = head * self.k.shape[1] // self.q.shape[1]
        k, v = (x[sequence, kv_head, : self.length].double() for x in (self.k, self.v))
        return self.query[sequence, head].double() * self.scale, k, v

    def dense(self):
        k, v = (x[:, :, : self.length] for x in (self.k, self.v))
        mask = self.valid_mask[:, None, None, : self.length]
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(self.query[:, :, None], k, v, mask, enable_gqa=True)[:, :, 0]

    def with_copies_of_mean_rows(self, rows):
        """Dense attention in which each row that isn't in `rows` is replaced by the mean of its cluster's like."""
        out = torch.zeros_like(self.query, dtype=torch.float64)
        for sequence in range(len(out)):
            for head in range(out.shape[1]):
                q, k, v = (x.clone() for x in self.rows_of(sequence, head))
                labels = self.index.labels[sequence, head, : self.length].clone()
                is_exact = torch.zeros_like(labels, dtype=torch.bool)
                is_exact[rows[sequence][head]] = True
                for cluster in labels[labels >= 0].unique():
                    rest = (labels == cluster) & ~is_exact
                    k[rest], v[rest] = k[rest].mean(0), v[rest].mean(0)
                is_seen = is_exact | (labels >= 0) if self.settings.proxies else is_exact
                out[sequence, head] = (k[is_seen] @ q).softmax(0) @ v[is_seen]
        return out


def assert_index_is_true_to_its_rows(decoder):
    """Every real row is a sink, recent, or in the list, the count and the sums of its nearest cluster."""
    index, codebook = decoder.index, decoder.codebook
    for sequence, layout in enumerate(decoder.layouts):
        old_rows = decoder.valid_mask[sequence, : decoder.length - layout.recent].nonzero()[layout.sink :, 0]
        for head in range(decoder.q.shape[1]):
            _, k, v = decoder.rows_of(sequence, head)
            labels = index.labels[sequence, head]
            assert torch.equal((labels >= 0).nonzero()[:, 0], old_rows)
            points = k[old_rows] @ codebook.projection[sequence, head].double() - codebook.centre[sequence, head]
            distances = torch.cdist(points, codebook.centroids[sequence, head, : max(layout.num_clusters, 1)].double())
            own = distances.gather(1, labels[old_rows, None].long())[:, 0]
            torch.testing.assert_close(own, distances.amin(1), rtol=1e-3, atol=1e-3)
            spans = zip(index.starts[sequence, head].tolist(), index.counts[sequence, head].tolist(), strict=True)
            for cluster, (start, count) in enumerate(spans):
                rows = (labels == cluster).nonzero()[:, 0]
                assert index.members[sequence, head, start : start + count].tolist() == rows.tolist()
                expected = torch.stack([k[rows], k[rows].square(), v[rows]]).sum(1)
                torch.testing.assert_close(
                    index.sums[sequence, head, :, cluster].double(), expected, rtol=1e-4, atol=1e-3
                )
