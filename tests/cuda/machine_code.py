"""Reads the disassembly of the built kernels, and counts what their loops issue.

JAXNORM_TEST_MACHINE_CODE can name another build of the module, as for more architectures.
"""

import collections
import functools
import importlib.util
import itertools
import os
import pathlib
import re
import shutil
import subprocess
import typing

import pytest

TYPES = {"13__nv_bfloat16": "bfloat16", "6__half": "float16", "f": "float32", "d": "float64"}
FORMS = ("scalar", "vector", "plain")  # see Form in xla_ffi/cuda/kernels.h
COPY, STORE = "LDGSTS.E.BYPASS.128", "STG.E.128"


class Kernel(typing.NamedTuple):
    name: str
    dtype: str
    form: str | None  # a merge has none


class Instruction(typing.NamedTuple):
    address: int
    conditional: bool
    opcode: str
    operands: str

    @property
    def target(self) -> int | None:
        return int(self.operands.split()[-1], 16) if self.opcode.startswith("BRA") else None

    @property
    def always_jumps(self) -> bool:
        if self.target is None:
            return self.opcode == "BRX"
        return not (self.conditional or "," in self.operands)


Code = list[Instruction]


def cuobjdump(option: str, architecture: int) -> str:
    file = os.environ.get("JAXNORM_TEST_MACHINE_CODE")
    file = file or pytest.importorskip("jaxnorm._cuda", reason="it was built without CUDA").__file__
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or []
    path = os.pathsep.join([*(str(pathlib.Path(r, "cu13/bin")) for r in roots), os.environ["PATH"]])
    if not (shutil.which("cuobjdump", path=path) and shutil.which("nvdisasm", path=path)):
        pytest.skip("cuobjdump and nvdisasm are not installed")
    command = ["cuobjdump", option, f"-arch=sm_{architecture}", file]
    text = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    if "Function" not in text and ".entry" not in text:
        pytest.skip(f"the kernels were not built for sm_{architecture}")
    return text


def kernel_of(text: str) -> Kernel:
    """From its symbol, with which the text begins."""
    names = r"(?:Stream|OnChip|Merge|Register|Row)[A-Za-z]+?"
    symbol = rf"({names})I(?:\w*?FlavorI)?({'|'.join(TYPES)})(?:L\w*?FormE(\d))?E"
    name, dtype, form = re.search(symbol, text.split()[0]).groups()
    return Kernel(name, TYPES[dtype], form and FORMS[int(form)])


def parse(disassembly: str) -> dict[Kernel, Code]:
    line = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+)([^;]*);")
    kernels = {}
    for text in disassembly.split("Function : ")[1:]:
        kernels[kernel_of(text)] = [
            # One that never runs still takes its turn.
            Instruction(
                int(address, 16), bool(guard), "NOP" if "!PT" in guard else opcode, operands
            )
            for address, guard, opcode, operands in line.findall(text)
        ]
    return kernels


@functools.cache
def kernels(architecture: int) -> dict[Kernel, Code]:
    return parse(cuobjdump("-sass", architecture))


def has(code: Code, prefix: str) -> bool:
    return any(instruction.opcode.startswith(prefix) for instruction in code)


def loops(code: Code, *prefixes: str) -> list[Code]:
    """The innermost loops that have an instruction with each of the prefixes."""
    ends = {i.target: i.address for i in code if i.target is not None and i.target < i.address}
    bodies = [[i for i in code if start <= i.address <= end] for start, end in ends.items()]
    found = [body for body in bodies if all(has(body, prefix) for prefix in prefixes)]
    return [body for body in found if not any(set(other) < set(body) for other in found)]


class Turn(typing.NamedTuple):
    """One way through a loop's body."""

    instructions: int
    special: int  # results of the special-function unit
    accesses: frozenset[str]  # of COPY and STORE
    loads_signs: bool = False
    compares: bool = False  # floats, as an activation with a kink does


def turns(loop: Code) -> set[Turn]:
    """Every way from the top of the loop to its last instruction."""
    # A jump table's entries are not listed. They are the places that nothing else leads to.
    jumped_to = {instruction.target for instruction in loop}
    cases = [b.address for a, b in itertools.pairwise(loop) if a.always_jumps]
    cases = [address for address in cases if address not in jumped_to]
    arriving = collections.defaultdict(set, {loop[0].address: {Turn(0, 0, frozenset())}})
    for instruction, following in zip(loop, [*loop[1:], None], strict=True):
        opcode = instruction.opcode
        assert not opcode.startswith("CALL"), "a subroutine is not followed"
        special, access = opcode.startswith("MUFU"), {opcode} & {COPY, STORE}
        leaving = {
            Turn(
                turn.instructions + 1,
                turn.special + special,
                turn.accesses | access,
                turn.loads_signs or opcode.startswith("LDG.E.U8"),
                turn.compares or opcode.startswith("FSETP"),
            )
            for turn in arriving.pop(instruction.address, ())
        }
        for address in cases if opcode == "BRX" else [instruction.target]:
            arriving[address] |= leaving
        if following and not instruction.always_jumps:
            arriving[following.address] |= leaving
    return leaving


def loads_in_flight(code: Code, prefix: str) -> int:
    """The most such loads that a thread issues before it uses one or takes a branch."""
    most, pending = 0, []
    for instruction in code:
        registers = {int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)}
        if instruction.target is not None or any(registers & load for load in pending):
            pending = []
        if instruction.opcode.startswith(prefix):
            first = int(re.search(r"R(\d+)", instruction.operands)[1])
            words = 4 if ".128" in instruction.opcode else 2 if ".64" in instruction.opcode else 1
            pending.append(set(range(first, first + words)))
            most = max(most, len(pending))
    return most
