"""Calls the six operations directly, in the terms of xla_ffi/call.h, against the oracle.

The conformance suite reaches the kernels through the public functions. This reaches every shape
and option that the handlers accept.
"""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from emulator import OPS

from jaxnorm._core.options import Backend
from jaxnorm._core.roles import KINDS
from jaxnorm._kernels.ffi import role_mask

# By their codes, which exported programs hold.
ACTIVATIONS = (None, "relu", "silu", "leaky_relu")
ACTIVATIONS += ("gelu", "gelu_exact", "elu", "relu6", "hard_swish", "mish")
STATISTICS = ("count", "mean", "var", "mean_error")
PER_STATISTIC = (*STATISTICS, "dmean", "dvar")
Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Case:
    dims: tuple[int, int, int, int]  # samples, outer, channels, inner
    pool: int = 1
    group: int = 1
    dtype: str = "float32"
    activation: str | None = None
    y_is_f32: bool = False
    residual: str | None = None  # its type
    signs: bool = False
    mask: bool = False
    pre_bias: bool = False
    span: int = 1  # samples for each row of the parameters and of their gradients
    slope: float | None = None  # of leaky ReLU; None leaves the attribute out
    epsilon: float = 1e-5
    dy_addend: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.dims, self.pool, self.group)

    @property
    def real(self) -> np.dtype:
        return np.dtype("float64" if self.dtype == "float64" else "float32")

    @property
    def y_dtype(self) -> np.dtype:
        return jnp.dtype("float32" if self.y_is_f32 else self.dtype)

    def result_type(self, name: str) -> jax.ShapeDtypeStruct:
        samples, _, channels, _ = self.dims
        like_x = {"y": self.y_dtype, "dx": self.dtype, "dresidual": self.residual}
        if name in like_x:
            return jax.ShapeDtypeStruct(self.dims, jnp.dtype(like_x[name]))
        if name == "signs":
            return jax.ShapeDtypeStruct((int(np.prod(self.dims)) // 8,), np.uint8)
        if name in PER_STATISTIC:
            return jax.ShapeDtypeStruct((samples // self.pool, channels // self.group), self.real)
        span = self.span if name in ("dscale", "dbias", "dpre_bias") else 1
        return jax.ShapeDtypeStruct((samples // span, channels), self.real)

    def to_oracle(self, name: str, array: np.ndarray) -> np.ndarray:
        """As [samples / pool, pool, outer, inner, channels], with 1 where it is constant."""
        if name == "mask":
            array = array[..., None]
        elif array.ndim == 2:
            array = np.repeat(array, self.dims[0] // len(array), 0)[:, None, None]
        else:
            array = np.moveaxis(array, 2, -1)
        return array.reshape(-1, self.pool, *array.shape[1:])

    def from_oracle(self, name: str, array: np.ndarray) -> np.ndarray:
        shape = self.result_type(name).shape
        if len(shape) == 4:
            return np.moveaxis(array.reshape(-1, *array.shape[2:]), -1, 2)
        if name in PER_STATISTIC:
            return array[:, 0, 0, 0, :: self.group]
        return array.reshape(shape[0], -1, shape[1]).sum(1)


def call(backend: Backend, case: Case, op: str, inputs: dict, outputs: list[str]) -> dict:
    types = {name: case.result_type(name) for name in KINDS if name in outputs}
    itemsize = jnp.dtype(case.dtype).itemsize
    workspace_bytes = backend.workspace_bytes or (lambda *_: 0)  # the CPU kernels take none
    if size := workspace_bytes(OPS.index(op), itemsize, *case.shape):
        types["workspace"] = jax.ShapeDtypeStruct((size,), np.uint8)
    # Every other shape has dx take dy's place, as it does on most routes.
    in_place = "dx" in types and case.y_dtype == case.dtype and sum(case.dims) % 2 == 1
    aliases = {1: 0} if in_place else {}
    forced = getattr(backend, "forced", contextlib.nullcontext)
    with jax.enable_x64(), jax.default_device(jax.devices(backend.platform)[0]), forced():
        values = jax.ffi.ffi_call(
            backend.prefix + op, list(types.values()), input_output_aliases=aliases
        )(
            *(inputs[name] for name in KINDS if name in inputs),
            inputs=role_mask(inputs),
            outputs=role_mask(types),
            sample_axes=np.int64(1),
            channel_axis=np.int64(2),
            activation=np.int64(ACTIVATIONS.index(case.activation)),
            epsilon=np.float64(case.epsilon),
            **({} if case.slope is None else {"slope": np.float64(case.slope)}),
        )
        return {name: np.asarray(value) for name, value in zip(types, values, strict=True)}


def draw(case: Case, seed: int = 0) -> Arrays:
    random = np.random.default_rng(seed)
    samples, outer, channels, inner = case.dims

    def normal(shape, dtype, mean=0.0):
        return (mean + random.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))

    arrays = {"x": normal(case.dims, case.dtype, 1.0), "dy": normal(case.dims, case.y_dtype)}
    for name in ["scale", "bias"] + ["pre_bias"] * case.pre_bias:
        arrays[name] = normal((samples // case.span, channels), case.real)
    if case.residual:
        arrays["residual"] = normal(case.dims, case.residual)
    if case.mask:
        arrays["mask"] = random.random((samples, outer, inner)) < 0.7
        unused = ~arrays["mask"] & (random.random((samples, outer, inner)) < 0.5)
        unused = np.broadcast_to(unused[:, :, None], case.dims)
        arrays["dy"][unused] = 0
        arrays["x"][unused] = np.nan
    if case.dy_addend:
        arrays["dy_addend"] = normal(case.dims, case.y_dtype)
        if case.mask:  # it is the sum that must be zero
            arrays["dy"][unused] = -arrays["dy_addend"][unused]
    return arrays


def expected(case: Case, arrays: Arrays) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each result from the oracle, with its error bound. Zeroes `dy` next to a kink."""
    unused = np.isnan(arrays["x"])  # see draw()
    operands = arrays | {"x": np.where(unused, 0, arrays["x"]).astype(case.dtype)}
    parts = [operands.pop(name) for name in ("dy", "dy_addend") if name in operands]
    norm = oracle.Norm(
        {name: case.to_oracle(name, array) for name, array in operands.items()},
        axes=(1, 2, 3),
        group=case.group,
        epsilon=case.epsilon,
        activation=case.activation,
        leak=0.01 if case.slope is None else case.slope,
    )
    for part in parts:
        part[case.from_oracle("y", norm.near_kink())] = 0
    norm.pull_back(case.to_oracle("dy", sum(parts[1:], parts[0])))  # added in their own type
    norm.add_sums_between_passes()
    wanted = {
        name: tuple(
            case.from_oracle(name, np.broadcast_to(array, value.shape))
            for array in (value, norm.bounds[name])
        )
        for name, value in norm.values.items()
    }
    return wanted | {"y": (np.where(unused, np.nan, wanted["y"][0]), wanted["y"][1])}


def run(backend: Backend, case: Case, arrays: Arrays, totals: Arrays | None = None) -> Arrays:
    """Forward and backward in one call each or, given dmean and dvar, as the four passes."""

    def pick(source, *names):
        return {name: source[name] for name in names if name in source}

    data = pick(arrays, "x", "pre_bias", "mask")
    affine = pick(arrays, "x", "scale", "bias", "pre_bias", "residual")
    applied = ["y"] + ["signs"] * case.signs
    if totals:
        out = call(backend, case, "moments", data, list(STATISTICS))
        out |= call(backend, case, "apply", affine | pick(out, *STATISTICS), applied)
    else:
        out = call(backend, case, "forward", data | affine, [*applied, *STATISTICS])

    saved = data | affine | pick(arrays, "dy", "dy_addend") | pick(out, "signs", *STATISTICS)
    if case.signs or not case.activation:
        saved.pop("residual", None)
    pulled = ["dx"] + ["dresidual"] * bool(case.residual)
    if totals:
        sums = ["grad_sum", "grad_dot"] + ["deviation_sum"] * case.pre_bias
        out |= call(backend, case, "backward_reduce", saved, sums + ["dresidual"] * case.dy_addend)
        if case.dy_addend:
            del saved["dy_addend"]
            saved["dy"], pulled = out["dresidual"], ["dx"]
        out |= call(backend, case, "backward_apply", saved | totals, pulled)
    else:
        gradients = ["dscale", "dbias"] + ["dpre_bias"] * case.pre_bias
        out |= call(backend, case, "backward", saved, pulled + gradients)
    between = ("signs", "workspace", "mean_error")
    return {name: value for name, value in out.items() if name not in between}


def check(backend: Backend, case: Case, arrays: Arrays | None = None, passes: bool = False) -> None:
    arrays = arrays or draw(case)
    wanted = expected(case, arrays)
    totals = {name: wanted[name][0].astype(case.real) for name in ("dmean", "dvar")}
    for name, actual in run(backend, case, arrays, totals if passes else None).items():
        oracle.assert_within(name, actual, *wanted[name])


def random_case(random: np.random.Generator, most_elements: int) -> Case:
    def one_of(*values):
        return values[random.integers(len(values))]

    while True:
        pool, group = one_of(1, 1, 1, 2, 3, 5, 40), one_of(1, 1, 1, 2, 3, 4, 10, 32, 300, 2100)
        span = one_of(1, 2, 7, 90) if pool == 1 else 1
        dims = (
            pool * span * one_of(1, 1, 2, 3),
            one_of(1, 1, 2, 7, 8, 24, 100, 333, 1024, 5000),
            group * one_of(1, 1, 2, 3, 8, 17, 32, 136),
            one_of(1, 1, 1, 1, 2, 3, 4, 8, 12, 49, 64, 200, 1001, 4096),
        )
        if np.prod(dims, dtype=float) <= most_elements:
            break
    dtype = one_of("float32", "float32", "bfloat16", "float16", "float64")
    activation = one_of(*ACTIVATIONS[:4], *ACTIVATIONS)
    residual = one_of(None, None, dtype, "float32")
    has_bytes = (dims[2] if dims[3] == 1 else dims[3]) % 8 == 0
    signs = bool(residual) and has_bytes and activation in ("relu", "leaky_relu")
    y_is_f32, mask, pre_bias = (one_of(False, False, True) for _ in range(3))
    pre_bias = pre_bias and pool == 1
    return Case(
        dims, pool, group, dtype, activation, y_is_f32, residual, signs, mask, pre_bias, span
    )
