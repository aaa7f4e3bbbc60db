"""Arrays that leave a fused function by other ways than its result, and errors in tracing."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formulas import X, assert_close
from jax.nn import relu

from jaxnorm import explain, fuse, layer_norm

Y = layer_norm(X)
LOG = []


@dataclasses.dataclass(frozen=True)
class Plain:
    y: object


@dataclasses.dataclass(slots=True)
class Slotted:
    y: object


class Logger:
    def __call__(self, y):
        LOG.append(y)


Pair = collections.namedtuple("Pair", "name y")


def assert_real(array, expected):
    assert not isinstance(array, jax.core.Tracer)
    assert_close(array, expected)


@pytest.mark.parametrize("kind", [Plain, Slotted, lambda y: types.SimpleNamespace(y=y)])
def test_a_result_that_is_no_pytree(kind):
    result = fuse(lambda x: [kind({"deep": (kind(Pair("y", layer_norm(x))),)})])(X)
    assert_real(result[0].y["deep"][0].y.y, Y)


def test_what_is_stored_in_an_argument_a_closure_or_a_global():
    store, last, logger = {}, None, Logger()

    def function(x, queue):
        nonlocal last
        store["y"] = last = y = layer_norm(x)
        queue.append(y)
        logger(y)
        return relu(y)

    queue = collections.deque()
    assert_real(fuse(function)(X, queue), relu(Y))
    for stored in (store["y"], last, queue[0], LOG.pop()):
        assert_real(stored, Y)


def test_a_stored_array_serves_the_transform_around_it():
    def loss(x, wrap):
        extra = []
        y = wrap(lambda: extra.append(jnp.sin(h := layer_norm(x)).sum()) or relu(h))()
        return y.sum() + extra[0]

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    assert_close(gradient(X, fuse), gradient(X, lambda f: f))


def test_explain_leaves_nothing_behind():
    model = types.SimpleNamespace(state=X, log=[])

    def function(x):
        model.state = model.new = layer_norm(x)
        model.log.append(model.state)

    for each in (function, fuse(function)):
        assert len(explain(each, X)) == 1
        assert vars(model).keys() == {"state", "log"} and model.state is X and not model.log


@pytest.mark.parametrize("use", [lambda f: fuse(f)(X), lambda f: explain(f, X)])
def test_branching_on_an_array_blames_the_right_function(use):
    def my_model(x):
        return x if jnp.sum(x) > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        use(my_model)
    assert "function my_model at " + __file__ in str(caught.value)
    assert "for jit" not in str(caught.value) and "jaxnorm.fuse" in str(caught.value)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, fuse, lambda f: jax.jit(fuse(f))])
def test_debug_nans_names_the_norm(wrap):
    def loss(x):
        return layer_norm(x).sum()

    for function in (wrap(loss), jax.grad(wrap(loss))):
        with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
            function(np.float32([1, np.inf, 2]))
        assert "jaxnorm" in str(caught.value) and "de-optimized" not in str(caught.value)
