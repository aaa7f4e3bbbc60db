"""Batch, group, instance, layer and RMS norm for JAX, on fused CUDA and SIMD CPU kernels.

The layers are in `jaxnorm.linen`, `jaxnorm.nnx`, `jaxnorm.equinox` and `jaxnorm.keras`.
"""

from jaxnorm._api.export import export_checks
from jaxnorm._api.functions import batch_norm, group_norm, instance_norm, moments, normalize
from jaxnorm._api.moments import Moments, merge_moments
from jaxnorm._api.row_functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxnorm._api.running import update_running
from jaxnorm._core.config import default_implementation
from jaxnorm._fuse.comparison import compare
from jaxnorm._fuse.override import override
from jaxnorm._fuse.report import explain
from jaxnorm._fuse.transform import fuse

__version__ = "0.1.0"

__all__ = [
    "Moments",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "compare",
    "default_implementation",
    "explain",
    "export_checks",
    "fuse",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "merge_moments",
    "moments",
    "normalize",
    "override",
    "rms_norm",
    "update_running",
]
