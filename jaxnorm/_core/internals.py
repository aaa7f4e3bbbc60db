"""What jaxnorm knows of JAX beyond its documented interface.

A new JAX can change any of it. tests/fuse/test_internals.py checks it, and `explain` names a norm
inside a primitive that is not known here.
"""

import contextlib
import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core, source_info_util
from jaxlib import _jax, xla_client


class Kind(enum.StrEnum):
    """The primitives that are read, by their names in a jaxpr."""

    ADD = "add"
    ADD_TANGENTS = "add_any"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    NEG = "neg"
    MAX = "max"
    MIN = "min"
    SQUARE = "square"
    INTEGER_POW = "integer_pow"
    POW = "pow"
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    ABS = "abs"
    ERF = "erf"
    ERFC = "erfc"
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    LOGISTIC = "logistic"
    TANH = "tanh"
    AND = "and"
    OR = "or"
    EQ = "eq"
    NE = "ne"
    GE = "ge"
    GT = "gt"
    LE = "le"
    LT = "lt"
    SELECT = "select_n"
    SUM = "reduce_sum"
    PSUM = "psum"
    INVARIANT_PSUM = "psum_invariant"
    PRODUCT = "dot_general"
    CONVOLUTION = "conv_general_dilated"
    MAX_POOL = "reduce_window_max"
    PAD = "pad"
    REVERSE = "rev"
    CAST = "convert_element_type"
    COPY = "copy"
    BROADCAST = "broadcast_in_dim"
    RESHAPE = "reshape"
    SQUEEZE = "squeeze"
    TRANSPOSE = "transpose"
    STACK = "stack"
    UNSTACK = "unstack"
    CONCATENATE = "concatenate"
    SLICE = "slice"
    SPLIT = "split"
    NAME = "name"
    VARY = "pvary"
    RESHARD = "reshard"
    CONSTRAIN = "sharding_constraint"
    JIT = "jit"
    CUSTOM_JVP = "custom_jvp_call"
    CUSTOM_VJP = "custom_vjp_call"
    CHECKPOINT = "remat2"
    SCAN = "scan"
    COND = "cond"
    WHILE = "while"
    SHARD_MAP = "shard_map"
    NORM = "jaxnorm"
    KERNEL = "jaxnorm_kernel"
    OTHER = ""


# Under JAX's upgrade flags, these come as objects that one primitive holds.
_HELD = {
    "RematTraced": Kind.CHECKPOINT,
    "Scan3": Kind.SCAN,
    "CustomJVPTraced": Kind.CUSTOM_JVP,
    "CustomVJPTraced": Kind.CUSTOM_VJP,
}
_KINDS = {each.value: each for each in Kind} | _HELD
# The parameters that hold jaxprs which are safe to rewrite. That of a custom rule is not.
_REWRITABLE = {
    Kind.JIT: ["jaxpr"],
    Kind.CHECKPOINT: ["jaxpr"],
    Kind.SCAN: ["jaxpr"],
    Kind.SHARD_MAP: ["jaxpr"],
    Kind.COND: ["branches"],
    Kind.WHILE: ["cond_jaxpr", "body_jaxpr"],
}
_PLACING = ("in_shardings", "out_shardings", "in_layouts", "out_layouts")


def _primitive_name(eqn: core.JaxprEqn) -> str:
    held = eqn.params.get("_prim")
    return eqn.primitive.name if held is None else type(held).__name__


def _params(eqn: core.JaxprEqn) -> dict[str, Any]:
    return getattr(eqn.params.get("_prim"), "params", eqn.params)


def kind(eqn: core.JaxprEqn) -> Kind:
    return _KINDS.get(_primitive_name(eqn), Kind.OTHER)


def name(eqn: core.JaxprEqn) -> str:
    """As users know it: that of the function which is called, or of the primitive."""
    if kind(eqn) in (Kind.JIT, Kind.CUSTOM_JVP, Kind.CUSTOM_VJP):
        return eqn.params.get("name") or next(bodies(eqn)).debug_info.func_name
    return _primitive_name(eqn)


def _programs(value: Any) -> Iterator[Any]:
    for each in value if isinstance(value, tuple | list) else [value]:
        if isinstance(each, jax.stages.Traced):
            yield each.jaxpr
        elif isinstance(each, core.Jaxpr | core.ClosedJaxpr):
            yield each


def opened(program: Any) -> core.Jaxpr:
    """Later JAXes have one class for jaxprs with and without their constants."""
    return program if isinstance(program, core.Jaxpr) else program.jaxpr


def constants(program: Any) -> dict[core.Var, Any]:
    return dict(zip(opened(program).constvars, getattr(program, "consts", ()), strict=False))


def with_equations(program: Any, eqns: list[core.JaxprEqn]) -> Any:
    jaxpr = opened(program).replace(eqns=eqns)
    return jaxpr if isinstance(program, core.Jaxpr) else program.replace(jaxpr=jaxpr)


def bodies(eqn: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """Every jaxpr that an equation holds, whether or not its primitive is known."""
    return (opened(each) for value in _params(eqn).values() for each in _programs(value))


def all_equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """This one, and those that it holds at any depth."""
    yield eqn
    for body in bodies(eqn):
        for inner in body.eqns:
            yield from all_equations(inner)


def called(eqn: core.JaxprEqn) -> Any:
    """The program that gives the value of a `jit` or `custom_jvp` function, or None."""
    if kind(eqn) not in (Kind.JIT, Kind.CUSTOM_JVP):
        return None
    return next(each for value in _params(eqn).values() for each in _programs(value))


def is_rewritable(eqn: core.JaxprEqn) -> bool:
    return kind(eqn) in _REWRITABLE


def map_bodies(eqn: core.JaxprEqn, function: Callable[[Any], Any]) -> core.JaxprEqn:
    """With `function` of each jaxpr that is safe to rewrite. The same object, if none changes."""
    old = {key: _params(eqn)[key] for key in _REWRITABLE.get(kind(eqn), ())}
    new = within(eqn, lambda: jax.tree.map(function, old))
    if new == old:
        return eqn
    if "_prim" in eqn.params:
        held = copy.copy(eqn.params["_prim"])
        vars(held).update(new, params=held.params | new)
        new = {"_prim": held}
    return eqn.replace(params=eqn.params | new)


def within(eqn: core.JaxprEqn, function: Callable[[], Any]) -> Any:
    """Calls a function where the equation's mesh axes are bound, as they are in its body."""
    if kind(eqn) is not Kind.SHARD_MAP:
        return function()
    results = []
    empty = jax.shard_map(
        lambda: results.append(function()),
        mesh=eqn.params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    with in_context(eqn):
        jax.make_jaxpr(empty)()
    return results[0]


def in_context(eqn: core.JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    return eqn.ctx.manager


def _lacks_mesh(eqn: core.JaxprEqn, other: core.JaxprEqn) -> bool:
    """Whether that is all that differs. A `jnp` function takes up its operands' mesh."""
    with in_context(other):
        mesh = jax.sharding.get_abstract_mesh()
    with in_context(eqn):
        if not jax.sharding.get_abstract_mesh().empty or mesh.manual_axes:
            return False
        with jax.sharding.use_abstract_mesh(mesh):
            return type(eqn.ctx)() == other.ctx


def has_effects(eqn: core.JaxprEqn) -> bool:
    """That a collective uses an axis name is none that has an order."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def shares_context(eqn: core.JaxprEqn, model: core.JaxprEqn) -> bool:
    """Whether it has `model`'s device, mesh and metadata, and no shardings of its own."""
    if eqn.ctx != model.ctx and not (_lacks_mesh(eqn, model) or _lacks_mesh(model, eqn)):
        return False
    if kind(eqn) is not Kind.JIT:
        return True
    places = (each for key in _PLACING for each in eqn.params[key])
    is_placed = any(p is not None and type(p).__name__ != "UnspecifiedValue" for p in places)
    return not (is_placed or eqn.params["compiler_options_kvs"])


def is_name(eqn: core.JaxprEqn) -> bool:
    """Also in its form under `jax_remat3`, which cannot be moved into a derivative's rule."""
    return kind(eqn) is Kind.NAME or _primitive_name(eqn) == "CheckpointName"


def has_policy(eqn: core.JaxprEqn) -> bool:
    """Whether it is a `checkpoint` that may save values by their names."""
    return kind(eqn) is Kind.CHECKPOINT and _params(eqn).get("policy") is not None


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many it carries; or zeros."""
    params = _params(eqn)
    if "ft_in" in params:
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params.get("num_consts", 0), params.get("num_carry", 0)


def is_sharding_error(error: Exception) -> bool:
    return type(error).__name__ == "ShardingTypeError"


def donates(eqn: core.JaxprEqn) -> bool:
    """Whether running it eagerly may delete an operand."""
    return any(
        any(each.params.get("donated_invars", ()))
        or "DONATE" in str(each.params.get("copy_semantics"))
        for each in all_equations(eqn)
    )


def bind(eqn: core.JaxprEqn, *operands: Any) -> list[Any]:
    params = eqn.primitive.get_bind_params(eqn.params)
    return jax.tree.leaves(eqn.primitive.bind(*operands, **params))


def scopes(eqn: core.JaxprEqn) -> str:
    """The named scopes and transforms around it, within its jaxpr."""
    return str(eqn.source_info.name_stack)


def is_under_derivative(eqn: core.JaxprEqn) -> bool:
    return "jvp(" in scopes(eqn)


def is_in_backward(eqn: core.JaxprEqn) -> bool:
    return "transpose(" in scopes(eqn) or "rematted_computation" in scopes(eqn)


def in_scope(eqn: core.JaxprEqn, scope: str) -> core.JaxprEqn:
    source = eqn.source_info
    return eqn.replace(source_info=source.replace(name_stack=source.name_stack.extend(scope)))


def source_line(eqn: core.JaxprEqn) -> str:
    return source_info_util.summarize(eqn.source_info)


def current_trace() -> object:
    return core.find_top_trace(())


def belongs_to(value: Any, trace: object) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is trace


def platform_of(value: Any) -> str | None:
    """That of the mesh in a value's type, if it has one."""
    sharding = getattr(jax.typeof(value), "sharding", None)
    return getattr(sharding and sharding.mesh.abstract_device, "platform", None)


def inline_early() -> Any:
    """For `jit`'s `inline`. In later JAXes, True inlines only at lowering."""
    return getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def transposable_checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it under `jax.checkpoint`, in the form that a JVP rule may use. The newer has none."""
    setting: Any = jax.config._value_holders["jax_remat3"]
    with setting(False):
        return jax.checkpoint(function)(*arguments)


def runs_on_host(ctx: Any) -> bool:
    """Whether the equation that is being lowered is under `compute_on("device_host")`."""
    return "device_host" in repr(ctx.jaxpr_eqn_ctx)


def partitioning_on(ctx: Any, mesh: jax.sharding.AbstractMesh) -> Any:
    """A lowering context in which `custom_partitioning` describes shardings by this mesh."""
    axes = dataclasses.replace(ctx.module_context.axis_context, abstract_mesh=mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


def register_cpu_targets_at_once() -> None:
    """JAX would otherwise hand FFI targets to XLA only when its CPU back end starts."""
    xla_client.register_custom_call_handler("cpu", _jax.register_custom_call_target)
