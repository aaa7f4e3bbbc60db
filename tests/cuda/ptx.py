"""Runs one block of a kernel's PTX, and counts the instructions that its warps issue.

Only the control flow is meant to be right: global memory holds zeros, and the other blocks of a
cluster look like this one.
"""

import functools
import operator
import re
import typing

import numpy as np

# The assembler folds these into their users.
FREE = re.compile(r"mov|ld\.param|cvta|cvt\.[us]\d+\.[us]\d+|bra\.uni|not\.pred")
# It makes a sequence of about so many instructions of these.
SEQUENCES = {r"(div|rem)\.[us]64": 80, r"(div|rem)\.[us]32": 20, r"(div|sqrt|rcp)\.rn": 8}
SEQUENCES |= {r"mul\.lo\.[us]64": 3, r"(add|sub|setp\.\w+|selp|min|max)\.[usb]64": 2}
VECTOR_ACCESS = re.compile(r"cp\.async\.cg|(ld|st)\.(global|shared)(\.nc)?\.v4\.[ub]32")
OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"{name}u": getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **dict.fromkeys(["fma", "mad"], lambda a, b, c: a * b + c),
    **dict.fromkeys(["mov", "cvta", "cvt"], lambda a: a),
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "abs": np.abs},
    **{"min": np.minimum, "max": np.maximum, "rem": np.fmod, "rcp": np.reciprocal},
    **{"shl": np.left_shift, "shr": np.right_shift, "sqrt": np.sqrt, "ex2": np.exp2},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "num": lambda a, b: (a == a) & (b == b),
    "selp": lambda a, b, c: np.where(c != 0, a, b),
    "clz": lambda a: 32 - np.frexp(a)[1],
    "rsqrt": lambda a: a**-0.5,
    "nan": lambda a, b: (a != a) | (b != b),
    "mapa": lambda a, _: a,
    "bfi": lambda a, b, at, n: b & ~(((1 << n) - 1) << at) | (a & (1 << n) - 1) << at,
}


class Instruction(typing.NamedTuple):
    guard: str
    parts: tuple[str, ...]
    operands: list[list[str]]
    cost: int
    place: str  # in the source, if it was compiled with -lineinfo


class Count(typing.NamedTuple):
    """Each warp's instruction counts once for each of its 32 threads."""

    total: int
    in_loops: int  # over the elements


@functools.cache
def parse(body: str) -> tuple[list[Instruction], dict[str, int]]:
    code, labels, place = [], {}, ""
    body = re.sub(r"//.*|^\s*(\{|\}$)|(?<=;)\s*\}", "", body[body.index("{") :], flags=re.M)
    for match in re.finditer(r"^\s*\.loc\s.*|(\$\w+):|[^\s;][^;]*;", body, re.M):
        text = match[0].strip()
        if match[1]:
            labels[match[1]] = len(code)
        elif text.startswith(".loc"):
            place = text
        elif not text.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?([\w.:]+)(.*);", text, re.S).groups("")
            operands = [re.findall(r"[^\s,{}[\]|]+", o) for o in re.findall(r"{.*?}|[^\s,]+", rest)]
            costs = (cost for pattern, cost in SEQUENCES.items() if re.match(pattern, opcode))
            cost = 0 if FREE.match(opcode) else next(costs, 1)
            code.append(Instruction(guard, tuple(opcode.split(".")), operands, cost, place))
    return code, labels


@functools.cache
def _dtype(name: str) -> np.dtype:
    kind = {"s": "i", "b": "u", "p": "u"}.get(name[0], name[0])
    return np.dtype("u4" if "x2" in name else f"{kind}{int(re.sub(r'[a-z]', '', name) or 8) // 8}")


class Block:
    def __init__(self, argument: bytes, threads: int, blocks: int, index: int) -> None:
        self.ids = np.arange(threads, dtype=np.uint64)
        self.memory = {
            "param": np.frombuffer(argument, np.uint8),
            "shared": np.zeros(1 << 18, "u1"),
        }
        given = {"%tid.x": self.ids, "%ntid.x": threads, "%ctaid.x": index, "%nctaid.x": blocks}
        self.registers = {name: self.ids * 0 + value for name, value in given.items()}

    def get(self, name: str, dtype: np.dtype) -> np.ndarray:
        if name not in self.registers:  # a number, or an address or a register that is zero
            is_float, is_integer = name[:2] in ("0f", "0d"), re.fullmatch(r"-?(\d+|0x\w+)", name)
            value = int(name[2:], 16) if is_float else int(name, 0) if is_integer else 0
            self.registers[name] = np.full_like(self.ids, value % 2**64)
        return self.registers[name].astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, name: str, value: np.ndarray, active: np.ndarray) -> None:
        bits = value.view(f"u{value.itemsize}") if value.dtype.kind == "f" else value
        self.registers[name] = np.where(active, bits.astype("u8"), self.get(name, _dtype("u64")))

    def _access(self, parts, operands, active) -> None:
        dtype, (names, (address,)) = _dtype(parts[-1]), operands[:: 1 if parts[0] == "ld" else -1]
        base, _, offset = address.partition("+")
        start = self.get(base, _dtype("s32")) + int(offset or 0)
        space = "param" if "param" in parts else "shared"
        memory = np.zeros(8, "u1") if "global" in parts else self.memory[space]
        memory = memory[: memory.size // dtype.itemsize * dtype.itemsize].view(dtype)
        for i, name in enumerate(names):
            places = (start // dtype.itemsize + i) % memory.size
            if parts[0] == "ld":
                self.set(name, memory[places], active)
            else:
                memory[places[active]] = self.get(name, dtype)[active]

    def execute(self, parts, operands, active) -> None:
        name = parts[0]
        if name in ("ld", "st"):
            return self._access(parts, operands, active)
        dtype, (results, *sources) = _dtype(parts[-1]), operands
        if name == "mov" and (count := len(results) * len(sources[0])) > 1:
            part = np.dtype(f"u{dtype.itemsize // count}")
            whole = dtype if len(results) > 1 else part
            packed = np.stack([self.get(each, whole) for each in sources[0]], -1)
            values = packed.view(part if len(results) > 1 else dtype).T
            return [self.set(*each, active) for each in zip(results, values, strict=True)]
        values = [self.get(each[0], dtype) for each in sources]
        if name == "shfl":
            value = values[0][self.ids ^ values[1]]
        elif name == "cvt":
            value = values[0].astype(_dtype(parts[-2]))
        else:
            if "wide" in parts:
                values = [each.astype(f"{dtype.kind}{2 * dtype.itemsize}") for each in values]
                values[2:] = [self.get(each[0], values[0].dtype) for each in sources[2:]]
            value = OPERATIONS[parts[1] if name == "setp" else name](*values)
        self.set(results[0], value & 1 if parts[-1] == "pred" else value, active)


def issued(body: str, block: Block) -> np.ndarray:
    """How often a warp issues each instruction. The threads that are furthest behind go first."""
    code, labels = parse(body)
    counts, at = np.zeros(len(code), int), np.zeros(block.ids.size, int)
    # Threads wait at a shuffle until no other can run, and at a barrier until none can shuffle.
    waits = [{"shfl": 1, "bar": 2, "barrier": 2}.get(each.parts[0], 0) for each in code]
    order = np.arange(len(code) + 1) + len(code) * np.array([*waits, 3])
    while (index := at[order[at].argmin()]) < len(code):
        (guard, parts, operands, _, _), here = code[index], at == index
        counts[index] += here.reshape(-1, 32).any(1).sum()
        at[here] += 1
        if guard:
            here &= (block.get(guard.lstrip("!"), _dtype("pred")) != 0) != guard.startswith("!")
        if parts[0] in ("bra", "ret"):
            at[here] = labels[operands[0][0]] if operands else len(code)
        elif parts[0] not in ("bar", "barrier", "cp"):
            with np.errstate(all="ignore"):
                block.execute(parts, operands, here)
    return counts


def in_loops(body: str, with_barriers: bool) -> np.ndarray:
    """Which instructions are in a loop that moves whole vectors."""
    code, labels = parse(body)
    flags = np.zeros(len(code), bool)
    for end, branch in enumerate(code):
        if branch.parts[0] == "bra" and (start := labels[branch.operands[0][0]]) < end:
            opcodes = [".".join(each.parts) for each in code[start:end]]
            if any(map(VECTOR_ACCESS.match, opcodes)) and (
                with_barriers or "bar.sync" not in opcodes
            ):
                flags[start : end + 1] = True
    return flags


def count(body: str, block: Block, loops_have_barriers: bool) -> Count:
    costs = 32 * issued(body, block) * [each.cost for each in parse(body)[0]]
    return Count(costs.sum(), costs[in_loops(body, loops_have_barriers)].sum())
