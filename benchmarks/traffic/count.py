"""Counts what a compiled program moves through a GPU's memory.

Each instruction of the entry computation reads its operands and writes its results once, products
and convolutions too. A streaming kernel reads its large operands twice. Caches are not modelled.
"""

import dataclasses
import math
import re
import typing
from collections.abc import Iterator
from typing import NamedTuple

import jax

from benchmarks.traffic.cards import Card
from jaxnorm._core.options import Op
from jaxnorm._core.roles import KINDS, Arrays
from jaxnorm._kernels import loader

_FREE = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "partition-id"}
_COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
_LIBRARY = re.compile(r'custom_call_target="__(cudnn|cublas)')
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$")


class Buffer(NamedTuple):
    itemsize: int
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


class Instruction(NamedTuple):
    name: str
    opcode: str
    operands: list[Buffer]
    results: list[Buffer]
    attributes: str

    @property
    def kernel(self) -> str | None:
        """The operation, if this is one of jaxnorm's custom calls."""
        found = re.search(r'custom_call_target="jaxnorm_(\w+)"', self.attributes)
        return found and found[1]


@dataclasses.dataclass(frozen=True)
class Traffic:
    bytes: int
    temporary: int
    transposes: int
    collectives: int
    kernels: int


def _buffers(types: str) -> list[Buffer]:
    return [
        Buffer(int(bits or 8) // 8, tuple(int(size) for size in sizes.split(",") if size))
        for bits, sizes in re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", types)
    ]


def instructions(text: str) -> Iterator[Instruction]:
    entry = text[text.index("\nENTRY ") :].split("\n}")[0].splitlines()[2:]
    results: dict[str, list[Buffer]] = {}
    for line in entry:
        name, types, opcode, operands, attributes = _INSTRUCTION.match(line).groups("")
        if opcode in ("while", "conditional", "call"):
            raise ValueError(f"Only straight programs can be counted, and {name} is a {opcode}.")
        results[name] = _buffers(types)
        read = re.findall(r"%([\w.-]+)", operands)
        buffers = [buffer for operand in read for buffer in results[operand]]
        yield Instruction(name, opcode, buffers, results[name], attributes)


def _second_read(call: Instruction, card: Card) -> int:
    """The bytes that a kernel reads again because they do not stay on the chip."""
    if call.kernel not in ("forward", "backward"):
        return 0
    number = {k: int(v) for k, v in re.findall(r"(\w+) = (\d+) : i64", call.attributes)}
    if "rows" in number:  # which every card holds on chip at the networks' widths
        return 0

    def by_role(mask: int, buffers: list[Buffer]) -> Arrays:
        return Arrays.of([role for i, role in enumerate(KINDS) if mask >> i & 1], buffers)

    arrays = by_role(number["inputs"], call.operands) | by_role(number["outputs"], call.results)
    x, split, axis = arrays.x.shape, number["sample_axes"], number["channel_axis"]
    dims = math.prod(x[:split]), math.prod(x[split:axis]), x[axis], math.prod(x[axis + 1 :])
    pool, group = dims[0] // arrays.mean.shape[0], x[axis] // arrays.mean.shape[1]
    problem = typing.get_args(Op).index(call.kernel), arrays.x.itemsize, *dims, pool, group
    tier = loader.module("cuda").planned_tier(
        *problem, arrays.residual is not None, card.architecture, card.sms
    )
    again: tuple[str, ...] = ("x",)
    if call.kernel == "backward":  # with an addend, the first pass leaves the sum in dresidual
        again += ("dy", "residual", "signs") if arrays.dy_addend is None else ("dresidual",)
    return sum(b.bytes for b in arrays.only(*again).values()) if tier == "streaming" else 0


def moved(instruction: Instruction, card: Card) -> int:
    opcode = instruction.opcode
    if opcode in _FREE or opcode.endswith("-done"):
        return 0
    results = instruction.results
    if opcode.endswith("-start"):  # whose result can repeat its operands
        results = results[-len(instruction.operands) :]
    elif _LIBRARY.search(instruction.attributes) and len(results) > 1:
        results = results[:-1]  # scratch memory, of which nobody can tell how much is used
    once = sum(buffer.bytes for buffer in (*instruction.operands, *results))
    return once + _second_read(instruction, card)


def count(compiled: jax.stages.Compiled, card: Card) -> Traffic:
    program = list(instructions(compiled.as_text()))
    return Traffic(
        bytes=sum(moved(each, card) for each in program),
        temporary=compiled.memory_analysis().temp_size_in_bytes,
        # Not those of packed signs, which are a sixteenth of an activation or less.
        transposes=sum(
            "transpose" in each.name and each.opcode == "fusion" and each.results[0].itemsize > 1
            for each in program
        ),
        collectives=sum(
            bool(_COLLECTIVE.match(each.opcode)) and "done" not in each.opcode for each in program
        ),
        kernels=sum(each.kernel is not None for each in program),
    )
