"""`compare`, and its report."""

import dataclasses
import functools
import importlib.metadata
import math
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxnorm._core import internals
from jaxnorm._fuse.rewrite import SCOPE
from jaxnorm._fuse.step import Step
from jaxnorm._fuse.table import Table
from jaxnorm._fuse.transform import checked_callable, fuse
from jaxnorm._kernels import loader

_WAYS: dict[str, Callable[[Any], Any]] = {
    "stock": lambda fn: fn,
    "fused": fuse,
    "save_memory": functools.partial(fuse, save_memory=True),
}
_ROUNDS = 9
_LEAST_SECONDS = 0.02  # of one sample, so that the clock and the dispatch do not count
_LEAST_CHANGE = 0.02  # less than this comes and goes with where the arrays lie in memory


@dataclasses.dataclass
class Measurement:
    """Of one way to run the function. What could not be measured for lack of memory is None.

    Attributes:
      seconds: for one call, as the median of `samples`.
      compile_seconds: to trace and compile it.
      temporary_bytes: the memory that it needs beside its arguments and results, by XLA's account.
      samples: the seconds for one call, in each round.
    """

    seconds: float | None = None
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    samples: list[float] = dataclasses.field(default_factory=list, repr=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Table):
    """What `compare` measured. It prints as a table.

    Attributes:
      stock, fused, save_memory: a `Measurement` for each way.
      difference: the norm of fused minus stock over the norm of stock, for the result or for the
        gradient, whichever is larger. None if either way ran out of memory.
      has_gradient: whether the calls included one.
      machine: the device, and the versions.
    """

    stock: Measurement
    fused: Measurement
    save_memory: Measurement
    difference: float | None
    has_gradient: bool
    machine: str

    def _time_ratio(self, way: Measurement) -> str:
        if way is self.stock or not (way.seconds and self.stock.seconds):
            return ""
        # Samples of one round met the same load.
        low, high = np.percentile(np.divide(way.samples, self.stock.samples), [20, 80])
        ratio = way.seconds / self.stock.seconds
        is_noise = low <= 1 <= high or abs(ratio - 1) < _LEAST_CHANGE
        return f"{ratio:.2f}{' (within the noise)' * bool(is_noise)}"

    def _row(self, name: str, way: Measurement) -> list[str]:
        size, stock = way.temporary_bytes, self.stock.temporary_bytes
        return [
            name,
            "out of memory" if way.seconds is None else f"{1e3 * way.seconds:.4g} ms",
            self._time_ratio(way),
            "" if size is None else f"{size / 1e6:.4g} MB",
            f"{size / stock:.2f}" if size is not None and stock and way is not self.stock else "",
            "" if way.compile_seconds is None else f"{way.compile_seconds:.1f} s",
        ]

    def _table(self) -> Sequence[Sequence[str]]:
        heading = ["", "time", "over stock", "temporary memory", "over stock", "compiling"]
        return [heading, *(self._row(name, getattr(self, name)) for name in _WAYS)]

    def _summary(self) -> str:
        work = (
            "the result and its gradient" if self.has_gradient else "the result, with no gradient"
        )
        difference = "not known" if self.difference is None else f"{self.difference:.1e}"
        return f"Measured: {work}. Relative difference from stock: {difference}.\n{self.machine}"


class _Way:
    """Compiles and times one. Once it has run out of memory it does nothing more."""

    def __init__(self, arrays: Any) -> None:
        self.measurement, self._arrays, self._calls = Measurement(), arrays, 1
        self._program: Any = None
        self.results: Any = None

    def _trying(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            text = str(error).lower()
            is_memory = "resource_exhausted" in text or "out of memory" in text
            if not (is_memory or isinstance(error, MemoryError)):
                raise
            self._program = self.measurement.seconds = None

    def prepare(self, trace: Callable[[], jax.stages.Traced]) -> None:
        def action() -> None:
            start = time.perf_counter()
            self._program = trace().lower().compile()
            self.measurement.compile_seconds = time.perf_counter() - start
            self.measurement.temporary_bytes = self._program.memory_analysis().temp_size_in_bytes
            # To read an array whose allocation has failed would abort the process.
            self.results = jax.tree.map(
                _on_host, jax.block_until_ready(self._program(self._arrays))
            )
            self._calls = math.ceil(_LEAST_SECONDS / self._seconds())

        self._trying(action)

    def _seconds(self) -> float:
        start = time.perf_counter()
        for _ in range(self._calls - 1):
            self._program(self._arrays)
        jax.block_until_ready(self._program(self._arrays))
        return (time.perf_counter() - start) / self._calls

    def sample(self) -> None:
        def action() -> None:
            self.measurement.samples.append(self._seconds())
            self.measurement.seconds = float(np.median(self.measurement.samples))

        if self._program:
            self._trying(action)


def _on_host(array: jax.Array) -> np.ndarray:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.array(jax.random.key_data(array) if is_key else array)


def _distance(ours: Any, stock: Any) -> float:
    """Infinities and NaN that the two have in common do not count."""
    gap = size = 0.0
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True):
        a, b = (each.astype(complex if np.iscomplexobj(each) else float).ravel() for each in pair)
        counts = np.isfinite(b) | ~((a == b) | (np.isnan(a) & np.isnan(b)))
        if not (np.isfinite(a[counts]).all() and np.isfinite(b[counts]).all()):
            return math.inf
        gap = math.hypot(gap, np.linalg.norm(a[counts] - b[counts]))
        size = math.hypot(size, np.linalg.norm(b[counts]))
    return gap / size if size else math.inf if gap else 0.0


def _machine(arrays: Sequence[jax.Array]) -> str:
    devices = max((each.devices() for each in arrays), key=len, default=jnp.zeros(()).devices())
    device = next(iter(devices))
    detail = " ".join(device.client.platform_version.split())
    if device.platform == "cpu":
        detail = loader.instruction_set()
    packages = ["jaxnorm", "jax", "jaxlib", *["flax"] * ("flax" in sys.modules)]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"On {len(devices)} x {device.device_kind} ({detail}), with {versions}."


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Measures what `fuse` gains on `fn(*args, **kwargs)`, on your own device.

    It compiles `fn` as it is, under `fuse`, and under `fuse` with `save_memory=True`. It runs the
    three in turns, and compares their time, memory and results. If `fn` gives a scalar, or a tuple
    that starts with one, the gradient by the first argument is included. NNX modules may be among
    the arguments. They and all other state are left as they were.

    Raises:
      TypeError, ValueError: `fn` is not callable or is fused already, or an argument is abstract.
    """
    checked_callable(fn)
    step = Step(fn, args, kwargs)
    ways = {name: _Way(step.arrays) for name in _WAYS}

    def trace(name: str) -> jax.stages.Traced:
        with step.leaving_no_trace():
            traced = jax.jit(step.function(_WAYS[name])).trace(step.arrays)
        eqns = (each for eqn in traced.jaxpr.eqns for each in internals.all_equations(eqn))
        if name == "stock" and any(SCOPE in internals.scopes(eqn) for eqn in eqns):
            raise ValueError("fn must not be fused: compare applies jaxnorm.fuse to it by itself.")
        return traced

    order = random.Random(0)  # or each would always inherit the same neighbour's cache
    tasks: list[Callable[[], None]] = [
        functools.partial(way.prepare, functools.partial(trace, name)) for name, way in ways.items()
    ]
    for _ in range(_ROUNDS):
        tasks += [way.sample for way in order.sample(list(ways.values()), len(ways))]
    for task in tqdm(tasks, "jaxnorm.compare", leave=False, delay=3):
        task()
    ours, stock = ways["fused"].results, ways["stock"].results
    return Comparison(
        **{name: way.measurement for name, way in ways.items()},
        difference=max(map(_distance, ours, stock)) if ours and stock else None,
        has_gradient=bool(step.trained),
        machine=_machine(list(step.arrays.values())),
    )
