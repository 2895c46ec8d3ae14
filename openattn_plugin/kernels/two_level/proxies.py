"""The partial result of a tile of proxies, as `two_level.proxies` defines them. The second kernel runs this."""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.softmax import NO_LOGIT, accumulate, empty_partial
from openattn_plugin.kernels.two_level.records import LEAST_SPREAD

_VARIANCE_SLOPE, _VARIANCE_MIDDLE = map(tl.constexpr, constants.VARIANCE_FIT)
_DROP_SLOPE, _DROP_MIDDLE = map(tl.constexpr, constants.DROP_FIT)
_LEAST_DISTANCE = tl.constexpr(constants.LEAST_DISTANCE)
_MOST_BOOST, _SHARE_SLOPE = tl.constexpr(constants.MOST_BOOST), tl.constexpr(constants.SHARE_FIT)


@triton.jit
def weigh_proxies(means, spreads, sizes, cutoff, mean_variance, mean_values, directions):
    """The proxy logits (clusters, lanes), and the partial result that has every member at its proxy's logit."""
    distances = (cutoff[None, :] - means) / (spreads + LEAST_SPREAD)
    unread, distances = tl.sigmoid(tl.maximum(distances * _SHARE_SLOPE, -80.0)), tl.maximum(distances, _LEAST_DISTANCE)
    odds = (distances - spreads / 2 - _VARIANCE_MIDDLE) * _VARIANCE_SLOPE
    tilts = spreads * spreads * tl.sigmoid(tl.maximum(odds, -80.0))
    excess = (distances - _DROP_MIDDLE) * -_DROP_SLOPE
    drops = spreads * (tl.maximum(excess, 0.0) + tl.log(1 + tl.exp(-tl.abs(excess)))) / _DROP_SLOPE
    proxy_logits = means + tl.minimum(tilts / 2 - drops, _MOST_BOOST)

    logits = tl.where(sizes > 0, proxy_logits + tl.log(tl.maximum(sizes, 1).to(tl.float32)), NO_LOGIT)
    partial = empty_partial(directions.shape[0], directions.shape[1])
    out, denominator, highest = accumulate(partial, logits, None, mean_values)
    lean = tl.sum(tl.where(sizes > 0, tl.exp(logits - highest[None, :]) * tilts * unread, 0.0), 0)
    out += directions * (lean / (mean_variance + LEAST_SPREAD * LEAST_SPREAD))[None, :]
    return proxy_logits, (out, denominator, highest)
