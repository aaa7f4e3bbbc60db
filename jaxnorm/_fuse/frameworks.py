"""What Keras and Haiku keep beside a function's arguments and results. Neither is imported."""

import sys
from typing import Any

_MASKING = "keras.src.backend.common.masking"


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def hidden_state() -> list[Any]:
    """The objects that take a model's updates while one of their pure functions runs."""
    get_scope = _loaded("keras.src.backend.common.stateless_scope", "get_stateless_scope")
    return [get_scope and get_scope(), _loaded("haiku._src.base", "frame_stack")]


def mask_of(array: Any) -> Any:
    """The mask that Keras has attached to an array, or None."""
    get_mask = _loaded(_MASKING, "get_keras_mask")
    return get_mask and get_mask(array)


def attach_mask(array: Any, mask: Any) -> None:
    _loaded(_MASKING, "set_keras_mask")(array, mask)
