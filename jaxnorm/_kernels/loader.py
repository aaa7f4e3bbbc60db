"""Loads the compiled modules and registers their handlers with XLA."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import jax

from jaxnorm._core import internals
from jaxnorm._core.options import Backend


class UnavailableError(RuntimeError):
    """A platform's kernels cannot run. The message gives the cause and the fix."""


class BrokenInstallationError(UnavailableError):
    """Every installation has the CPU kernels, so there is no going on without them."""


# Tests put a Backend here, to replace the one of its platform when a program is lowered.
override = jax.make_user_context(None)

_MISSING = {
    "cpu": "jaxnorm._cpu is not built. If this is a source checkout, it hides the installed "
    "package: run from another folder, or install it with `pip install -e .`.",
    "cuda": "this installation was built without them. Reinstall on Linux with JAXNORM_CUDA unset.",
}


def _load(platform: str) -> ModuleType | str:
    """The platform's module, or why there is none."""
    name = f"jaxnorm._{platform}"
    if importlib.util.find_spec(name) is None:
        return _MISSING[platform]
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return f"{name} failed to load ({error}). Reinstall jaxnorm on this machine."


def _register() -> str | None:
    """Gives XLA the handlers, or says why it refuses them. It promises an interface for a year."""
    try:
        # A refusal that came only when the back ends start would leave JAX with no devices. The
        # CUDA plugin has jaxlib's version, so it refuses what the CPU does.
        internals.register_cpu_targets_at_once()
        for platform, xla_name in (("cpu", "cpu"), ("cuda", "CUDA")):
            if isinstance(loaded := _modules[platform], ModuleType):
                for op, handler in loaded.handlers().items():
                    jax.ffi.register_ffi_target(Backend.prefix + op, handler, platform=xla_name)
    except Exception as error:
        return f"JAX {jax.__version__} refuses jaxnorm's kernels ({error}). Upgrade jaxnorm."
    return None


# At import, so that exported and cached programs find their targets too.
_modules = {platform: _load(platform) for platform in _MISSING}
_refusal = _register()


def module(platform: str) -> ModuleType:
    loaded = _modules[platform]
    if isinstance(loaded, str):
        kind = BrokenInstallationError if platform == "cpu" else UnavailableError
        raise kind(f"jaxnorm's {platform.upper()} kernels are missing: {loaded}")
    return loaded


def cuda_devices() -> list[jax.Device]:
    try:
        return jax.devices("cuda")
    except RuntimeError:
        return []


def used_ordinals() -> list[int]:
    """CUDA's numbers for the GPUs that JAX uses in this process."""
    own = (each for each in cuda_devices() if each.process_index == jax.process_index())
    return [each.local_hardware_id for each in own]


def default_platform() -> str:
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def is_for_gpu(arrays: Iterable[Any]) -> bool | None:
    """Whether a program of these arrays runs on a GPU. None if it may yet be lowered for one."""
    if override.value and override.value.card:
        return True
    if platform := next(filter(None, map(internals.platform_of, arrays)), None):
        return platform in ("gpu", "cuda")
    return default_platform() == "gpu" or None


def has_widest_vectors() -> bool:
    """Whether the kernels that stand for the CPU's have AVX-512's, or are the CUDA ones."""
    if override.value and override.value.workspace_bytes:
        return True
    return isinstance(_modules["cpu"], ModuleType) and instruction_set() == "avx512"


def instruction_sets() -> list[str]:
    """Those of this processor, the best last."""
    return module("cpu").instruction_sets()


def instruction_set() -> str:
    """The one that the process started with."""
    return os.environ.get("JAXNORM_CPU_ISA") or instruction_sets()[-1]


def use_instruction_set(name: str) -> None:
    """For every later call in this process, those of compiled and exported programs too."""
    available = instruction_sets()
    if name not in available:
        raise ValueError(
            f"JAXNORM_CPU_ISA must be unset or one of this processor's {available}, got {name!r}."
        )
    module("cpu").use_instruction_set(available.index(name))


@functools.cache
def load(platform: str) -> Backend:
    """The kernels of "cpu" or "cuda".

    Raises:
      UnavailableError: they were not built, or JAX or the GPU's driver cannot run them.
    """
    kernels = module(platform)
    if _refusal:
        raise UnavailableError(_refusal)
    if platform == "cpu":
        return Backend(platform)
    # With no GPU there is no driver to ask, and the program is being lowered for another machine.
    # A card that JAX does not use may be of any age.
    if (used := used_ordinals()) and (cause := kernels.probe(used)):
        raise UnavailableError(
            f"jaxnorm's CUDA kernels cannot run here: {cause}. They need a GPU of compute "
            "capability 7.5 or later that JAXNORM_CUDA_ARCHS did not leave out, and a driver "
            "for the CUDA that built them (525 or later for CUDA 12, 580 for CUDA 13)."
        )
    return Backend(platform, workspace_bytes=kernels.workspace_bytes)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"{message} Until then the slower 'xla' path is used.", stacklevel=1)


if (_forced := os.environ.get("JAXNORM_CPU_ISA")) and isinstance(_modules["cpu"], ModuleType):
    use_instruction_set(_forced)
