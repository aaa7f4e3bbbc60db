"""Decides whether a batch norm is folded into the product before it, and does so."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Options
from jaxnorm._core.primitives import Inlining
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import expanded_shapes, statistics_dtype
from jaxnorm._core.walker import Walker
from jaxnorm._fold import layers, product
from jaxnorm._fuse import recomputation, replacement, rule, views
from jaxnorm._fuse.graph import Graph
from jaxnorm._fuse.views import is_cast

# These move weights about, and do so in any type.
_MOVING = (*views.KINDS, Kind.REVERSE, Kind.VARY, Kind.JIT)
# Folding with given statistics copies the weights. They may be this large beside the product's
# result: on a GPU if they are copied anyway to be rounded, or if not; and on a CPU, where XLA has
# no epilogues, so that only a backward gains.
_LARGEST_ROUNDED, _LARGEST_ON_GPU, _LARGEST_ON_CPU = 2, 1 / 2, 1 / 16
# In training, as counted by `make traffic`: the passes over the narrow input that folding adds, and
# the bytes that its further products cost whatever their size, and for each weight.
_NARROW_PASSES, _FIXED_BYTES, _BYTES_PER_WEIGHT = 13, 40e6, 64


class _Layer(NamedTuple):
    product: product.Product
    eqns: list[core.JaxprEqn]  # the product, and the views from it to the norm
    views: list[views.View]
    inputs: Any
    weights: Any  # the product's operand
    rounding: core.JaxprEqn | None  # the cast that leads to it from wider weights

    @property
    def source(self) -> Any:
        return self.rounding.invars[0] if self.rounding else self.weights


def fold(graph: Graph, norm: core.JaxprEqn, on_gpu: bool, save_memory: bool) -> None:
    options: Options = norm.params["options"]
    is_given = norm.params["op"] == "apply"
    arrays = Arrays.of(norm.params["roles"], norm.invars)
    if options.group > 1 or len(options.reduced) + 1 != arrays.x.aval.ndim or options.is_row_norm:
        return  # only batch norm's statistics can be folded
    layer = _layer_before(graph, arrays.x, arrays.x.aval.ndim + options.axis)
    if not is_given and not (layer and _widening(layer) > 1):
        return  # as for most norms, so the report need not say so
    cause: str | None = "its input does not come straight from a convolution or dense layer"
    if layer:
        choice = layers.Choice(on_gpu, _pays_without_gradient(norm, layer, on_gpu))
        cause = _objection(graph, norm, layer, arrays) or _cost(norm, layer, on_gpu)
        cause = cause or _exchange(graph, norm, layer, choice, save_memory and not is_given)
    if layer and not cause:
        conditions = ["under a gradient"] * (is_given and not choice.always)
        is_exact = layers.has_exact_gradient(layer.product, arrays.x.aval.dtype)
        conditions += ["unless its scale is trained"] * (not is_exact and arrays.scale is not None)
        into = ", ".join([f"the {layer.product.name} before it", *conditions])
        return notes.record_folding(norm, into, None)
    notes.record_folding(norm, None, cause)
    if is_given and on_gpu and not save_memory:
        _take_apart(graph, norm, arrays)


def _take_apart(graph: Graph, norm: core.JaxprEqn, arrays: Arrays) -> None:
    def call(value: Callable[[Any], jax.Array]) -> list[jax.Array]:
        return [layers.apart(norm.params["options"], arrays.map(lambda _, atom: value(atom)))]

    if layers.prefers_to_be_apart(norm.params["options"], arrays.map(lambda _, atom: atom.aval)):
        graph.exchange(norm, {norm}, replacement.spliced(norm, call, norm.invars, norm.outvars))


def _layer_before(graph: Graph, x: Any, axis: int) -> _Layer | None:
    eqns: list[core.JaxprEqn] = []
    between: list[views.View] = []
    while (eqn := graph.producer(x)) and (view := views.through(eqn)) and not view.name:
        eqns, between, x = [eqn, *eqns], [view, *between], eqn.invars[0]
    source_axis = views.follow(views.undoing(between), axis)
    if not eqn or source_axis is None or not (found := product.of(eqn, source_axis)):
        return None
    inputs, weights = eqn.invars[:: 1 if found.weights_index else -1]
    atom = weights
    while (cast := graph.producer(atom)) and len(cast.invars) == 1 and _only_moves(cast):
        atom = cast.invars[0]
    is_rounding = cast and is_cast(cast) and cast.invars[0].aval.dtype == jnp.float32  # type: ignore[attr-defined]
    return _Layer(found, [eqn, *eqns], between, inputs, weights, cast if is_rounding else None)


def _only_moves(eqn: core.JaxprEqn) -> bool:
    return all(internals.kind(each) in _MOVING for each in internals.all_equations(eqn))


def _widening(layer: _Layer) -> float:
    """A pointwise product's output channels over its input channels; 0 for any other."""
    if not (pointwise := layer.product.pointwise):
        return 0
    k, c = (layer.weights.aval.shape[axis] for axis in pointwise.weight_axes)
    return c / k if isinstance(k * c, int) and k else 0


def _objection(graph: Graph, norm: core.JaxprEqn, layer: _Layer, arrays: Arrays) -> str | None:
    """Why the folded layer would not mean the same, or not be as exact."""
    options: Options = norm.params["options"]
    types = arrays.map(lambda _, atom: atom.aval)
    dtype, shapes = types.x.dtype, expanded_shapes(options, types).without("x", "residual")
    large = (layer.inputs.aval, layer.weights.aval, *types.only("residual").values(), options)
    if options.implementation == "native":
        return "implementation='native' was asked for"
    if not all(graph.only_consumer(eqn.outvars[0]) for eqn in layer.eqns):
        return f"something else uses the {layer.product.name}'s output"
    if options.saved_as:
        return "its input or its statistics are named for a checkpoint"
    if arrays.mask is not None:
        return "it has a mask"
    if any(shape[axis] != 1 for shape in shapes.values() for axis in options.reduced):
        return "it has parameters or statistics for each sample"
    if any(each.dtype != dtype for each in large):
        return f"the {layer.product.name}, the norm and the residual differ in type"
    if any(layer.weights.aval.sharding.spec):
        return "the weights are split over devices"
    if dtype == jnp.float16 or options.epsilon == 0:
        return f"the scaled weights could leave the range of {dtype}"
    if dtype == jnp.bfloat16 and not layer.rounding:
        return "the weights are bfloat16 already, and would be rounded twice"
    if norm.params["op"] == "forward" and dtype != jnp.bfloat16:
        return f"in {dtype}, statistics from the input's covariance would be less exact"
    return rule.for_equations(layer.eqns, norm, arrays.x, None)


def _cost(norm: core.JaxprEqn, layer: _Layer, on_gpu: bool) -> str | None:
    """Why folding would not pay."""
    x: Any = layer.eqns[0].outvars[0].aval
    size, weights = _size(x), layer.weights.aval.size
    if norm.params["op"] == "apply":
        largest = _LARGEST_ROUNDED if layer.rounding else _LARGEST_ON_GPU
        largest = largest if on_gpu else _LARGEST_ON_CPU
        fits = isinstance(weights, int) and weights <= size * largest
        return None if fits and size else "a copy of the weights would cost more than it saves"
    if not on_gpu:
        return "in training it pays only on a GPU"
    passes = _saved_passes(norm) - _NARROW_PASSES / _widening(layer)
    pays = passes * size * x.dtype.itemsize > _FIXED_BYTES + _BYTES_PER_WEIGHT * weights
    if not (pays and isinstance(x.size, int)):
        return f"the {layer.product.name} is too small, or widens too little"
    return None


def _pays_without_gradient(norm: core.JaxprEqn, layer: _Layer, on_gpu: bool) -> bool:
    """On a GPU only as an epilogue. On a CPU the weights are small enough to cost nothing."""
    activation = norm.params["options"].activation
    is_epilogue = layer.product.has_epilogue and (not activation or activation.name == "relu")
    return is_epilogue or not on_gpu


def _size(x: Any) -> float:
    """On one device."""
    mesh = x.sharding.mesh
    devices = math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *mesh.explicit_axes))
    return views.rough_size(x.shape) / devices


def _saved_passes(norm: core.JaxprEqn) -> int:
    """Over the wide array, forward and backward. Only ReLU can be a product's epilogue."""
    activation = norm.params["options"].activation
    if activation and activation.name != "relu":
        return 3
    return 6 if "residual" in norm.params["roles"] or not activation else 5


def _exchange(
    graph: Graph, norm: core.JaxprEqn, layer: _Layer, choice: layers.Choice, recomputes: bool
) -> str | None:
    options: Options = norm.params["options"]
    operands = Arrays.of(norm.params["roles"], norm.invars).without("x")
    source = recomputation.source_of(graph, layer.inputs) if recomputes else None

    def call(value: Callable[[Any], jax.Array]) -> list[jax.Array]:
        u, weights = value(layer.inputs), value(layer.source)
        if layer.rounding:
            known = {layer.rounding.outvars[0]: weights}
            weights = Walker(Inlining(), graph.producers, known).read(layer.weights)
        small = operands.without("residual").map(lambda _, atom: value(atom).ravel())
        arrays = small.map(lambda _, array: array.astype(statistics_dtype(u.dtype)))
        if operands.residual is not None:
            arrays |= Arrays(
                residual=views.apply(views.undoing(layer.views), value(operands.residual))
            )
        if norm.params["op"] == "apply":
            y = layers.with_given_statistics(layer.product, options, choice, u, weights, arrays)
            results = Arrays(y=y)
        else:
            recipe = source and source.recipe(value)
            results = layers.with_batch_statistics(
                layer.product, options, u, recipe, weights, arrays
            )
        results |= Arrays(y=views.apply(layer.views, results.y))
        return results.values()[: len(norm.outvars)]

    atoms = [layer.inputs, layer.source, *operands.values(), *(source.atoms if source else ())]
    try:
        new = replacement.spliced(norm, call, atoms, norm.outvars)
    except replacement.UnfitError as error:
        return str(error)
    return graph.exchange(norm, {norm, *layer.eqns}, new)
