from .attention.report import Report as Report
from .cluster_index.geometry import Geometry as Geometry
from .integrations.transformers.api import Run as Run
from .integrations.transformers.api import apply as apply
from .integrations.transformers.api import index as index
from .integrations.transformers.cache import OpenAttentionCache as OpenAttentionCache
from .integrations.transformers.calibration import calibrate as calibrate
from .settings import Settings as Settings
