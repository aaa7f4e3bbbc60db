"""Reads the collectives out of a compiled program."""

import math
import re

_ITEM_BYTES = {"pred": 1, "u8": 1, "bf16": 2, "f16": 2, "f32": 4, "s32": 4, "u32": 4, "f64": 8}
_KINDS = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def collectives(compiled):
    """The kind of each, and the bytes of its result."""
    return [
        (kind, sum(_bytes(*array) for array in re.findall(r"(\w+)\[([\d,]*)\]", result)))
        for result, kind in re.findall(rf"= (.*?) ({_KINDS})(?:-start)?\(", compiled.as_text())
    ]


def _bytes(dtype, dims):
    return _ITEM_BYTES[dtype] * math.prod(int(size) for size in dims.split(",") if size)
