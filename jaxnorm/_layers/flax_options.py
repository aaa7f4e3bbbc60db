"""The options of Flax's norm layers that jaxnorm implements. A later Flax may add others."""

import functools
import inspect
from typing import Any

KINDS = ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm")
_SHARED = """self x mask epsilon dtype param_dtype use_scale scale_init axis_name axis_index_groups
    use_fast_variance force_float32_reductions parent name num_features promote_dtype rngs
    scale_metadata"""
_BIAS = "use_bias bias_init bias_metadata"
_OWN = {
    "BatchNorm": f"{_BIAS} use_running_average axis momentum",
    "GroupNorm": f"{_BIAS} num_groups group_size reduction_axes",
    "InstanceNorm": f"{_BIAS} feature_axes",
    "LayerNorm": f"{_BIAS} feature_axes reduction_axes",
    "RMSNorm": "feature_axes reduction_axes",
}


def unknown(stock: Any, kind: str) -> dict[str, Any]:
    """The options of Flax's class that are new to us, with their defaults."""
    return _unknown(kind, stock.__init__, inspect.unwrap(stock.__call__))


@functools.cache
def _unknown(kind: str, *methods: Any) -> dict[str, Any]:
    known = f"{_SHARED} {_OWN[kind]}".split()
    parameters = (p for method in methods for p in inspect.signature(method).parameters.values())
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {p.name: p.default for p in named if p.name not in known}


def check(layer: Any) -> None:
    """Our classes inherit any new option, and would ignore it."""
    for stock in type(layer).__mro__:
        if stock.__name__ in KINDS and stock.__module__.startswith("flax."):
            for name, default in unknown(stock, stock.__name__).items():
                if (value := getattr(layer, name, default)) is not default and value != default:
                    raise ValueError(
                        f"jaxnorm does not know Flax's option {name}, which is set to {value!r}. "
                        f"Upgrade jaxnorm, or use Flax's own {stock.__name__} for this layer."
                    )
