"""The kernels that stand in for `selection/reference.py`, under the same names."""

from sinksparse_plugin.kernels.features import token_features as token_features
from sinksparse_plugin.kernels.groups import gather_tokens as gather_tokens
from sinksparse_plugin.kernels.groups import pool_groups as pool_groups
from sinksparse_plugin.kernels.mean_queries import block_masses as block_masses
from sinksparse_plugin.kernels.mean_queries import corrections as corrections
from sinksparse_plugin.kernels.regrouping import halve as halve
from sinksparse_plugin.kernels.regrouping import nearest_anchors as nearest_anchors
from sinksparse_plugin.kernels.scores import keep_best as keep_best
from sinksparse_plugin.kernels.scores import score_blocks as score_blocks
