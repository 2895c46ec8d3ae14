"""The two ways to find the tokens that a step reads."""

from typing import NamedTuple

from torch import Tensor

from openattn_plugin.cluster_index.base import ClusterIndex
from openattn_plugin.cluster_index.codebook import Codebook
from openattn_plugin.cluster_index.flat.codebook import FlatCodebook
from openattn_plugin.cluster_index.flat.index import FlatIndex
from openattn_plugin.cluster_index.two_level.codebook import TwoLevelCodebook
from openattn_plugin.cluster_index.two_level.index import TwoLevelIndex
from openattn_plugin.cluster_index.usage import HeadShape
from openattn_plugin.settings import Settings


class Search(NamedTuple):
    codebook_type: type[Codebook]
    index_type: type[ClusterIndex]


SEARCHES = {"flat": Search(FlatCodebook, FlatIndex), "two_level": Search(TwoLevelCodebook, TwoLevelIndex)}


def mean_shares(usage: Tensor, calls: int, heads: HeadShape, settings: Settings) -> tuple[float, float]:
    """Tokens read, as the paper counts them, and bytes moved, each as a share of what dense attention reads."""
    terms = (usage.mean((0, 1)) / calls).tolist()
    moved = SEARCHES[settings.search].index_type.moved_bytes(terms, heads, settings)
    return terms[0] + 1.5 * terms[1], moved / heads.token_bytes
