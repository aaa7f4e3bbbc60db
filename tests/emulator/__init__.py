"""Runs the CUDA kernels on the CPU, as FFI targets. docs/kernels.md says what that can show.

The library is built from this folder's CMakeLists.txt into `build/emulator`.
"""

import contextlib
import ctypes
import dataclasses
import functools
import pathlib
import typing
from collections.abc import Callable, Iterator, Sequence

import jax
import pytest

from jaxnorm._core.activations import ACTIVATIONS
from jaxnorm._core.options import Backend, Op
from jaxnorm._kernels import loader
from jaxnorm._kernels.flattening import row_workspace_bytes

ROOT = pathlib.Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "build/emulator/libemulator.so"
MISSING = None if LIBRARY.exists() else f"the CUDA emulator is not built: there is no {LIBRARY}"
required = pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
PREFIX = "jaxnorm_emulated_"
OPS = typing.get_args(Op)
TIERS = {"block": 1, "cluster": 2, "streaming": 3}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The pretended device: by default an H100 with few SMs, so that small inputs fill it."""

    sms: int = 4
    shared_per_block: int = 227 * 1024
    shared_per_sm: int = 228 * 1024
    architecture: int = 90
    driver: int = 99000  # as cudaDriverGetVersion gives it
    ptx: int = 90  # the architecture that the kernels claim to be compiled for
    largest_cluster: int = 8  # that finds room
    refuses_opt_in: bool = False  # to more than 48 KB of shared memory
    launch_error: int = 0  # a cudaError_t that every launch returns
    load_error: int = 0  # the same, for loading a kernel
    device: int = 0  # tells apart devices that are alike; kernels stay loaded on each
    seed: int = 0  # of the order of blocks and threads
    misalign: bool = False  # every array starts one element past a 16-byte boundary
    edge_blocks: int = 0  # if not 0, only this many clusters or blocks run at each end of a grid
    # The call on this line goes wrong: a barrier or a copy is left out, a wait lets one more batch
    # stay in flight, or a shuffle's mask loses a lane.
    planted_line: int = 0
    planted_file: str = ""


T4 = Settings(4, 64 * 1024, 64 * 1024, architecture=75, ptx=75)
# SM counts from NVIDIA's data sheets; shared memory from the CUDA programming guide.
CARDS = {
    "T4": dataclasses.replace(T4, sms=40),
    "A100": Settings(108, 163 << 10, 164 << 10, architecture=80),
    "L4": Settings(58, 99 << 10, 100 << 10, architecture=89),
    "H100": Settings(132, 227 << 10, 228 << 10, architecture=90),
    "B200": Settings(148, 227 << 10, 228 << 10, architecture=100),
}


class Launch(typing.NamedTuple):
    kernel: str  # an operation ("forward" and "backward" are on chip), "row_..." or "merge_..."
    vector_bytes: int
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    global_bytes: int  # that its threads read and wrote


class Described(typing.NamedTuple):
    """A launch that was not run."""

    kernel: str
    form: str
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    argument: str  # its bytes, as 0x...


class Pass(typing.NamedTuple):
    """A planned launch."""

    tier: str
    kernel: str
    vector_bytes: int
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    workspace_bytes: int
    steps: int
    rounds: int
    contiguous_bytes: int
    wave: int  # blocks that run at once
    registers: int  # that the planner assumes


def _integers(values: Sequence[int]) -> ctypes.Array:
    return (ctypes.c_int64 * len(values))(*values)


def _records(kind: type, text: bytes) -> list:
    rows = (line.split() for line in text.decode().splitlines())
    return [kind(*(int(word) if word.isdigit() else word for word in row)) for row in rows]


def _configure(library: ctypes.CDLL, settings: Settings) -> None:
    *numbers, file = dataclasses.astuple(settings)
    library.emulator_configure(bytes(_integers(numbers)) + file.encode().ljust(64, b"\0"))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY))
    library.emulator_handler.restype = ctypes.c_void_p
    library.emulator_workspace_bytes.restype = ctypes.c_int64
    for name in ("take_log", "last_tier", "probe", "plans", "describe"):
        getattr(library, f"emulator_{name}").restype = ctypes.c_char_p
    _configure(library, Settings())
    for ordinal, op in enumerate(OPS):
        handler = jax.ffi.pycapsule(library.emulator_handler(ordinal))
        jax.ffi.register_ffi_target(PREFIX + op, handler, platform="cpu")
    return library


def workspace_bytes(op: int, itemsize: int, *shape: int) -> int:
    size = _library().emulator_workspace_bytes(op, itemsize, _integers(shape))
    if size < 0:
        raise ValueError(f"the CUDA kernels refuse the shape {shape}")
    return size


@dataclasses.dataclass(frozen=True)
class Tiered(Backend):
    """CUDA kernels and a tier. That is a setting of the process, and so no part of a program."""

    tier: int = dataclasses.field(default=0, compare=False)  # see TIERS; 0 is the planner's choice
    force_tier: Callable[[int], None] | None = dataclasses.field(default=None, compare=False)

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        """Calls must finish inside this context."""
        self.force_tier(self.tier)
        try:
            yield
        finally:
            self.force_tier(0)


def backend(tier: int = 0) -> Tiered:
    """For `loader.override`."""
    return Tiered("cpu", PREFIX, workspace_bytes, None, tier, _library().emulator_force_tier)


def on_gpu(tier: int = 0) -> Tiered:
    """The real kernels in the same form."""
    force_tier = loader.module("cuda").force_tier
    return Tiered(**vars(loader.load("cuda")), tier=tier, force_tier=force_tier)


@contextlib.contextmanager
def pretending(settings: Settings) -> Iterator[None]:
    """Calls must finish inside this context, since the device is the whole process's."""
    _configure(_library(), settings)
    try:
        yield
    finally:
        _configure(_library(), Settings())


def launches() -> list[Launch]:
    """The launches that have finished since this was last called."""
    return _records(Launch, _library().emulator_take_log())


def driver_queries() -> int:
    """How often the driver was asked about a device or a kernel since this was last called."""
    return _library().emulator_take_queries()


def last_tier(op: int) -> str:
    return _library().emulator_last_tier(op).decode()


def probe(machine_code: int, ptx: int, toolkit: int = 13000) -> str:
    """What `_cuda.probe()` would say if it were built for these architectures, by this CUDA."""
    return _library().emulator_probe(machine_code, ptx, toolkit).decode()


def planned(
    op: str,
    shape: Sequence[int],
    itemsize: int,
    *,
    tier: int = 0,
    dy_itemsize: int | None = None,
    residual_itemsize: int = 0,
    aligned: bool = True,
    signs: bool = False,
    gradients: int = 2,
    grad_span: int = 1,
    workspace: int | None = None,
) -> list[Pass]:
    """The passes of the first plan, then those of the fallbacks. Nothing runs."""
    ordinal = OPS.index(op)
    options = (
        itemsize,
        (dy_itemsize or itemsize) if op.startswith("backward") else 0,
        residual_itemsize,
        aligned,
        signs,
        gradients if op in ("backward", "backward_reduce") else 0,
        grad_span if op == "backward" else 1,
        workspace_bytes(ordinal, itemsize, *shape) if workspace is None else workspace,
    )
    text = _library().emulator_plans(ordinal, _integers(shape), _integers(options), tier)
    return _records(Pass, text)


def described(
    op: str,
    shape: Sequence[int],
    dtype: str,
    activation: str | None,
    rows: int,
    residual: bool,
    add: bool,
    span: int,
) -> list[Described]:
    """The launches of a usual "forward" or "backward" with a scale, of any size. Nothing runs."""
    ordinal, code = OPS.index(op), ACTIVATIONS[activation].code if activation else 0
    kind = ["float32", "bfloat16", "float16"].index(dtype)
    if rows:
        spans, sums = shape[0] // span, shape[2] * (3 - rows) * 4
        size = row_workspace_bytes(spans, span, 1, sums) * ordinal
    else:
        size = workspace_bytes(ordinal, 2 if kind else 4, *shape)
    options = _integers([kind, code, rows, residual, add, span, size])
    return _records(Described, _library().emulator_describe(ordinal, _integers(shape), options))
