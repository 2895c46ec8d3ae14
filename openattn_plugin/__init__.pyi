from .cache import OpenAttentionCache as OpenAttentionCache
from .calibration import calibrate as calibrate
from .geometry import Geometry as Geometry
from .inference import Run as Run
from .inference import apply as apply
from .inference import index as index
from .ops.settings import Settings as Settings
from .report import Report as Report
