"""DJL Serving's handler API. Importing it loads no model code."""

import sys

from djl_python.inputs import Input
from djl_python.other_engines import OtherEngines
from djl_python.outputs import Output
from djl_python.pair_list import PairList
from djl_python.session_manager import Session, SessionManager
from protocol import RELEASE as __version__

__all__ = ["Input", "Output", "PairList", "Session", "SessionManager", "__version__"]

sys.meta_path.append(OtherEngines())
