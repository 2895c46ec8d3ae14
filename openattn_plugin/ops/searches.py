"""The two ways to find the rows that a step reads."""

from typing import NamedTuple

from torch import Tensor

from openattn_plugin.ops.codebook import Codebook
from openattn_plugin.ops.flat.codebook import FlatCodebook
from openattn_plugin.ops.flat.index import FlatIndex
from openattn_plugin.ops.index import Index
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.two_level.codebook import SharedCodebook
from openattn_plugin.ops.two_level.index import PagedIndex
from openattn_plugin.ops.usage import Heads


class Search(NamedTuple):
    codebook: type[Codebook]
    index_type: type[Index]


SEARCHES = {"flat": Search(FlatCodebook, FlatIndex), "two_level": Search(SharedCodebook, PagedIndex)}


def mean_shares(usage: Tensor, calls: int, heads: Heads, settings: Settings) -> tuple[float, float]:
    """Rows read, as the paper counts them, and bytes moved, each as a share of what dense attention reads."""
    terms = (usage.mean((0, 1)) / calls).tolist()
    moved = SEARCHES[settings.search].index_type.moved_bytes(terms, heads, settings)
    return terms[0] + 1.5 * terms[1], moved / heads.row_bytes
