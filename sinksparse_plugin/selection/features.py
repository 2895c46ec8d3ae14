"""A few features of each token, whose distances say how differently two tokens act in the attention.

A key is described by its products with a sample of the queries. A query is described by its products with a sample of
the keys, less their mean, which no softmax sees. The features are the leading principal components of those products.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.kernels.constants import DAMPING, FEATURES, SAMPLE_TOKENS, SUBSPACE_ROUNDS


def token_features(q: Tensor, k: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """The features (2, heads, the longer length, features) of the queries and the keys, and their units (2, heads).

    Features are about 1 in size, which float16 can hold. Times its unit, a squared distance is one between products.
    """
    x = torch.stack([q[:, samples[0, :SAMPLE_TOKENS]], k[:, samples[1, :SAMPLE_TOKENS]]]).float()
    means = x.mean(2, keepdim=True)
    x, others = x - means, torch.stack([x[1] - means[1], x[0]])
    # The floors keep the features finite when the tokens are all equal.
    sizes = x.square().mean((2, 3), keepdim=True) + 1e-4 * means.square().mean(3, keepdim=True) + 1e-6
    other_sizes = others.square().mean((2, 3), keepdim=True) + 1e-6
    x, others = (y * (size * y.shape[2]).rsqrt() for y, size in ((x, sizes), (others, other_sizes)))

    projections = torch.eye(x.shape[3], device=x.device)[:, :: max(x.shape[3] // FEATURES, 1)][:, :FEATURES]
    for _ in range(SUBSPACE_ROUNDS):
        components = others @ (x.mT @ (x @ projections))
        gram = components.mT @ components
        gram.diagonal(dim1=2, dim2=3).mul_(1 + DAMPING).add_(1e-20)
        factor = torch.linalg.cholesky_ex(gram).L
        projections = torch.linalg.solve_triangular(factor.mT, others.mT @ components, upper=True, left=False)

    length, sides = max(q.shape[1], k.shape[1]), zip((q, k), means, projections * sizes.rsqrt(), strict=True)
    features = [F.pad((y.float() - mean) @ projection, (0, 0, 0, length - y.shape[1])) for y, mean, projection in sides]
    return torch.stack(features), (sizes * other_sizes).flatten(1)
