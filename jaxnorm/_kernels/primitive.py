"""The primitive that stands for one operation of the kernels, until lowering says whose."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, mlir

from jaxnorm._core import internals, primitives
from jaxnorm._core.options import Backend, Card, Executor, Op, Options
from jaxnorm._core.roles import DATA, STATISTICS, Arrays
from jaxnorm._core.shapes import result_types
from jaxnorm._core.sharding import follow, has_auto_axes, like, mesh_of
from jaxnorm._kernels import ffi, limits, loader
from jaxnorm._kernels.gpu import executor, neighbours, route
from jaxnorm._kernels.mesh import split
from jaxnorm._plain import steps


def execute(op: Op, options: Options, arrays: Arrays) -> Arrays:
    """All operands must vary over the same manual axes. Only "backward" takes peers."""
    request = split.device_request(arrays.x)
    values = _primitive.bind(
        *arrays.values(), op=op, options=options, roles=arrays.roles(), request=request
    )
    return Arrays.of(result_types(op, options, arrays).roles(), values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plain(op: Op, options: Options, arrays: Arrays) -> Arrays:
    return steps.plain(op, options, arrays).map(lambda _, result: like(arrays.x, result))


def _in_plain_jax(
    *values: jax.Array, op: Op, options: Options, roles: Sequence[str], request: Any
) -> list[jax.Array]:
    return _plain(op, options, Arrays.of(roles, values)).values()


_primitive = primitives.define("jaxnorm_kernel", _in_plain_jax)


@_primitive.def_abstract_eval
def _types(*avals: Any, op: Op, options: Options, roles: Sequence[str], request: Any) -> list[Any]:
    arrays = Arrays.of(roles, avals)
    x: Any = arrays.x
    return [
        x.update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=follow(x.sharding, x.shape, result.shape),
        )
        for result in result_types(op, options, arrays).values()
    ]


def _batch(
    axis: Any,
    values: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    op: Op,
    options: Options,
    roles: Sequence[str],
    request: Any,
) -> tuple[list[jax.Array], list[int | None]]:
    arrays, mapped = Arrays.of(roles, values), Arrays.of(roles, dims)
    if not mapped:
        results = execute(op, options, arrays)
        return results.values(), [None] * len(results.roles())
    # The kernels see the mapped axis as more samples.
    results = execute(op, options, Arrays.of(roles, primitives.leading(values, dims)))
    if op != "forward" or options.uses_row_kernels(op) or mapped.only(*DATA):
        return results.values(), [0] * len(results.roles())
    # Members with the same data have one set of statistics.
    results |= execute("moments", options, arrays.only(*DATA))
    return results.values(), [None if role in STATISTICS else 0 for role in results.roles()]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    """Only second and higher derivatives come here. They are those of plain JAX."""
    results = execute(params["op"], params["options"], Arrays.of(params["roles"], primals))
    function = functools.partial(_in_plain_jax, **params)
    _, derivatives = primitives.jvp_of(function, primals, tangents)
    return primitives.with_tangents(results, Arrays.of(results.roles(), derivatives))


def _transpose(
    cotangents: Sequence[Any],
    *values: Any,
    op: Op,
    options: Options,
    roles: Sequence[str],
    **_: Any,
) -> list[jax.Array | None]:
    """The backward operations are linear in dy, dmean and dvar. Transposed, they are a JVP."""
    arrays = Arrays.of(roles, values)
    unknown = arrays.map(lambda _, value: value.aval if ad.is_undefined_primal(value) else None)
    results = result_types(op, options, arrays | unknown).roles()
    pulled = primitives.pull_back(
        lambda inputs: _plain(op, options, arrays | inputs),
        unknown,
        primitives.without_zeros(Arrays.of(results, cotangents)),
    )
    return [getattr(pulled, role) for role in roles]


def _hidden_shards(ctx: mlir.LoweringRuleContext, x: jax.Array) -> int:
    """The number of devices over which the compiler may split x without its type showing it."""
    mesh = mesh_of(x)
    hidden = mesh.empty or has_auto_axes(mesh)
    return getattr(ctx.module_context.axis_context, "num_devices", 1) if hidden else 1


def _late_obstacle(platform: str | None, ctx: Any, x: jax.Array) -> str | None:
    """What `limits.obstacle` could not yet know."""
    if platform is None:
        return "it needs a CPU or an NVIDIA GPU, and this program is for another platform"
    if platform == "cuda" and internals.runs_on_host(ctx):
        return "compute_on moves it off the GPU"
    if platform == "cuda" and any(map(jax.export.is_symbolic_dim, x.shape)):
        return f"a CUDA kernel is planned for known sizes, got shape {x.shape}"
    context = ctx.module_context
    if _hidden_shards(ctx, x) > 1 and (
        context.lowering_parameters.for_export or context.axis_context.device_assignment is None
    ):
        return (
            "jaxnorm splits its kernels over Auto mesh axes in Python, which a program that is "
            "exported, or lowered without its devices, cannot hold. Make the axes Explicit"
        )
    return None


def _backend(platform: str | None, ctx: Any, options: Options, x: jax.Array) -> Backend | None:
    """The kernels that serve a call, or None for plain JAX."""
    required = options.implementation == "native"
    if cause := _late_obstacle(platform, ctx, x):
        if required:
            raise limits.refusal(cause)
        return None
    if (override := loader.override.value) and override.platform == platform:
        return override
    try:
        return loader.load(platform)
    except loader.UnavailableError as error:
        if required or isinstance(error, loader.BrokenInstallationError):
            raise
        loader.warn_once(str(error))
        return None


def _card(ctx: Any) -> Card:
    """The GPU that the program is for. An exported one is laid out for an H100."""
    client = ctx.module_context.backend
    if client is None or client.platform not in ("gpu", "cuda"):
        return Card(90, jax.__version_info__)
    return Card(round(10 * float(client.devices()[0].compute_capability)), jax.__version_info__)


# Jitted, so that equal layers are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _on_backend(
    backend: Backend,
    gpu: tuple[Card, neighbours.Neighbours] | None,
    devices: int,
    op: Op,
    options: Options,
    arrays: Arrays,
) -> Arrays:
    kernel: Executor = functools.partial(ffi.call, backend)
    if gpu:
        kernel = functools.partial(executor.execute, backend, *gpu)
    if devices > 1:
        return split.over_auto_axes(kernel, devices, op, options, arrays)
    if mesh_of(arrays.x).explicit_axes:
        return split.over_explicit_axes(kernel, op, options, arrays)
    return kernel(op, options, arrays)


def _lower(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    op: Op,
    options: Options,
    roles: Sequence[str],
    request: Any,
) -> Any:
    # Where the kernel takes these in place of dy, nothing is left that uses their add.
    dy: Any = Arrays.of(roles, values).dy
    addends = neighbours.stored_addends(dy) if op == "backward" else ()
    addends = tuple(a if a.type == dy.type else stablehlo.reshape(dy.type, a) for a in addends)

    def body(*operands: jax.Array) -> list[jax.Array]:
        arrays, parts = Arrays.of(roles, operands[: len(roles)]), operands[len(roles) :]
        if options.peers:
            return steps.in_steps(execute, op, options, arrays).values()
        backend = None if 0 in arrays.x.shape else _backend(platform, ctx, options, arrays.x)
        if backend is None:
            return _plain(op, options, arrays).values()
        card = _card(ctx) if platform == "cuda" else backend.card
        gpu = card and (card, neighbours.of(Arrays.of(roles, values), options.axis))
        if gpu and route.choose(*gpu, op, options, arrays).takes_two_gradients:
            arrays |= Arrays.of(("dy", "dy_addend"), parts)
        devices = _hidden_shards(ctx, arrays.x)
        return _on_backend(backend, gpu, devices, op, options, arrays).values()

    types = [*ctx.avals_in, *(ctx.avals_in[roles.index("dy")] for _ in addends)]
    lower = mlir.lower_fun(body, multiple_results=True)
    return lower(split.on_finest_mesh(ctx).replace(avals_in=types), *values, *addends)


primitives.register(_primitive, _jvp, _batch, _transpose)
for _platform in (None, "cpu", "cuda"):
    _rule = primitives.in_own_precision(functools.partial(_lower, _platform))
    # Not cached: the route on a GPU depends on the operations that produce the operands.
    mlir.register_lowering(_primitive, _rule, platform=_platform, cacheable=False)
