"""Every back end that this machine can run, behind one interface."""

import contextlib
import dataclasses
import functools
import re

import emulator
import jax
import pytest

import jaxnorm
from jaxnorm._core.options import Card
from jaxnorm._kernels import loader


def targets(text):
    """The jaxnorm custom calls in a lowered or compiled program, in order."""
    return re.findall(r'(?:custom_call @|custom_call_target=")(jaxnorm_\w+)', text)


@dataclasses.dataclass(frozen=True)
class _Program:
    key: tuple
    lowered: jax.stages.Lowered = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)
def _compiled(program):
    return program.lowered.compile()


@contextlib.contextmanager
def _instruction_set(name):
    before = loader.module("cpu").instruction_set()
    loader.use_instruction_set(name)
    try:
        yield
    finally:
        loader.use_instruction_set(before)


@dataclasses.dataclass(frozen=True)
class TestBackend:
    __test__ = False

    kind: str  # "cpu", "emulator", "cuda" or "xla"
    variant: str = ""  # an instruction set or a tier. All of one kind run the same programs.

    @property
    def name(self):
        return f"{self.kind}-{self.variant}".rstrip("-")

    @property
    def device(self):
        return jax.devices({"cuda": "cuda", "xla": None}.get(self.kind, "cpu"))[0]

    @property
    def marks(self):
        is_first = self == next((each for each in BACKENDS if each.kind == self.kind), self)
        return [getattr(pytest.mark, self.kind), *[pytest.mark.extra_variant] * (not is_first)]

    def kernels(self):
        if self.kind in ("xla", "cpu"):
            return loader.load("cpu") if self.kind == "cpu" else None
        if self.kind == "emulator" and emulator.MISSING:
            pytest.skip(emulator.MISSING)
        tiered = emulator.backend if self.kind == "emulator" else emulator.on_gpu
        return tiered(emulator.TIERS.get(self.variant, 0))

    @contextlib.contextmanager
    def active(self):
        kernels = self.kernels()
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.default_device(self.device))
            stack.enter_context(jaxnorm.default_implementation("native" if kernels else "xla"))
            if self.kind == "cpu":
                stack.enter_context(_instruction_set(self.variant))
            elif kernels:
                stack.enter_context(loader.override(kernels))
                stack.enter_context(kernels.forced())
            yield

    def compile(self, function, *args):
        """Jits the function, having checked that it runs on this back end alone."""
        lowered = jax.jit(function).lower(*args)
        called = targets(text := lowered.as_text())
        if self.kind == "xla":
            assert not called
        else:
            assert called, "no kernel is called"
            assert all(("emulated" in name) == (self.kind == "emulator") for name in called)
        if self.kind == "cuda":  # a CUDA graph would replay the tier that it recorded
            return lowered.compile()
        return _compiled(_Program((text, lowered.in_tree, lowered.out_tree), lowered))

    def run(self, function, *args):
        return jax.block_until_ready(self.compile(function, *args)(*args))


def _available():
    for name in reversed(loader.instruction_sets()):
        yield TestBackend("cpu", name)
    for name in emulator.TIERS:
        yield TestBackend("emulator", name)
    for name in ["planned", *emulator.TIERS] if loader.cuda_devices() else []:
        yield TestBackend("cuda", name)
    yield TestBackend("xla")


BACKENDS = list(_available())


def parameters(wanted=lambda backend: True):
    """For the `backend` fixture, or for a test that narrows it."""
    return [pytest.param(b, id=b.name, marks=b.marks) for b in BACKENDS if wanted(b)]


def only(wanted):
    return pytest.mark.parametrize("backend", parameters(wanted), indirect=True)


def as_on_a_gpu(architecture=90):
    """A GPU's routes and folding, with the CPU's kernels standing in for its own."""
    return loader.override(dataclasses.replace(loader.load("cpu"), card=Card(architecture)))
