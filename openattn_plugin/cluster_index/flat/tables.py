"""Labels, codes and member lists, with codes in position order."""

from dataclasses import dataclass, field

from torch import Tensor

from openattn_plugin.cluster_index.base import ClusterIndex


@dataclass(kw_only=True)
class FlatTables(ClusterIndex):
    """It needs contiguous storage, and every sequence in every step."""

    codes: Tensor  # int8 (slots, KV heads, capacity, code rank)
    labels: Tensor = field(metadata={"fill": -1})  # int16 (slots, heads, capacity): a cluster, or -1.
    members: Tensor  # int32 (slots, heads, items): each cluster's positions, ascending, from its start.
    starts: Tensor  # int32 (slots, heads, clusters)
