"""What `fuse` takes in, what it leaves, and that it changes nothing else."""

import functools
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import assert_close
from jax import lax
from jax.nn import relu, silu
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxnorm
from jaxnorm import explain, fuse

RNG = np.random.default_rng(0)
X, OTHER = RNG.standard_normal((2, 4, 3, 5, 8), np.float32)
ROWS = RNG.standard_normal((4, 8), np.float32)
ARGS = X, OTHER, ROWS


def bn(x, **options):
    return jaxnorm.batch_norm(x, ROWS[0], ROWS[1], **options)[0]


def gn(x, **options):
    return jaxnorm.group_norm(x, ROWS[0], ROWS[1], num_groups=2, **options)


def each(rows):
    return rows[:, None, None]


def both_ways(function, *args):
    results, pull_back = jax.vjp(function, *args)
    return results, pull_back(jax.tree.map(jnp.cos, results))


def check(function, *fused, args=ARGS, tolerance=2e-5):
    """The norms take in just these, and values and gradients stay as they are."""
    args = jax.tree.map(jnp.asarray, args)
    report = explain(fuse(function), *args)
    assert [", ".join(row.fused) for row in report] == list(fused)
    actual, expected = (
        jax.jit(functools.partial(both_ways, f))(*args) for f in (fuse(function), function)
    )
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(*jax.tree.map(lambda a: np.float32(a), (actual, expected)), tolerance)
    return report


def late_shortcut(x, other, rows):
    y, moments = jaxnorm.batch_norm(x)
    state = moments.mean * 0.1
    return relu(jnp.sin(other) + y), state


def channels_first(x, other, rows):
    x, other = (a.transpose(0, 3, 1, 2) for a in (x, other))
    y = gn((x + rows[..., None, None]).transpose(0, 2, 3, 1))
    return silu(y.transpose(0, 3, 1, 2) * rows[..., None, None] + other)


TAKEN = {
    "activation": (lambda x, o, r: relu(bn(x)), "relu"),
    "residual on the right": (lambda x, o, r: relu(bn(x) + o), "residual, relu"),
    "residual on the left": (lambda x, o, r: silu(o + gn(x)), "residual, silu"),
    "the norm's input as residual": (lambda x, o, r: x + bn(x), "residual"),
    "a residual that comes later": (late_shortcut, "residual, relu"),
    "two norms added": (lambda x, o, r: relu(bn(x) + bn(o)), "", "residual, relu"),
    "modulation": (lambda x, o, r: silu(gn(x) * (1 + each(r)) - each(r**2)), "modulation, silu"),
    "of batch norm": (lambda x, o, r: each(r) + each(r) * bn(x) / 2, "modulation"),
    "a factor for each sample": (
        lambda x, o, r: o + bn(x) * each(r[:, :1]),
        "modulation, residual",
    ),
    "a bias after the residual": (
        lambda x, o, r: relu(bn(x) + o + r[0]),
        "residual, modulation, relu",
    ),
    "time embedding": (lambda x, o, r: silu(gn(each(r) + (x + r[0]))), "pre-bias, silu"),
    "a broadcast one": (lambda x, o, r: gn(x - jnp.broadcast_to(each(r), x.shape)), "pre-bias"),
    "a bias before batch norm": (lambda x, o, r: jaxnorm.batch_norm(x + r[0]), "pre-bias"),
    "reshapes": (lambda x, o, r: relu(bn(x).reshape(4, -1) + o.reshape(4, -1)), "residual, relu"),
    "transposes": (channels_first, "pre-bias, modulation, residual, silu"),
    "more than was given": (lambda x, o, r: relu(bn(x, residual=o)), "residual, relu"),
    "with a mask": (lambda x, o, r: relu(gn(x + r[0], mask=o[..., :1] > 0)), "pre-bias, relu"),
    "the first of two activations": (lambda x, o, r: relu(silu(bn(x))), "silu"),
}


@pytest.mark.parametrize("name", TAKEN)
def test_taken(name):
    check(*TAKEN[name])


def test_casts():
    def block(x, other, rows):
        y = gn(x.astype("float32") + each(rows))
        return silu(y + other.astype("float32")).astype("bfloat16")

    args = jnp.bfloat16(X), jnp.bfloat16(OTHER), ROWS
    check(block, "pre-bias, cast, residual, silu", args=args, tolerance=2**-7)
    large = [v.aval for e in jax.make_jaxpr(fuse(block))(*args).eqns for v in e.outvars]
    assert [aval.dtype for aval in large if aval.size == X.size] == [jnp.bfloat16]


def test_what_was_computed_in_float64_stays_so():
    with jax.enable_x64(True):
        check(lambda x, o, r: silu(bn(x).astype("float64")), "", tolerance=0)
        check(lambda x, o, r: bn(x.astype("float64")), "", tolerance=0)


def second_consumer(x, other, rows):
    y = bn(x)
    return relu(y), y.sum()


def sum_is_returned(x, other, rows):
    z = bn(x) + other
    return relu(z), z


def gate_is_shared(x, other, rows):
    y = bn(x)
    gate = jax.nn.sigmoid(y)
    return y * gate, gate


def own_statistics(x, other, rows):
    y, moments = jaxnorm.batch_norm(x)
    return relu(y + other * moments.var)


def each_other_s_statistics(x, other, rows):
    (a, of_a), (b, of_b) = jaxnorm.batch_norm(x), jaxnorm.batch_norm(other)
    return a + x * of_b.var, b + x * of_a.var


LEFT = {
    "a second consumer": (second_consumer, "second consumer", ""),
    "a sum that is returned": (sum_is_returned, "second consumer", "residual"),
    "part of an activation is used": (gate_is_shared, "second consumer", ""),
    "its own result": (lambda x, o, r: (y := bn(x)) + jnp.roll(y, 1), "second consumer", ""),
    "its own statistics": (own_statistics, "own statistics", ""),
    "a cycle through two norms": (each_other_s_statistics, "own statistics", "", "residual"),
    "a factor for each position": (lambda x, o, r: gn(x) * o[..., :1], "mul", ""),
    "a factor after the residual": (lambda x, o, r: (bn(x) + o) * r[0], "mul", "residual"),
    "subtracted": (lambda x, o, r: o - bn(x), "sub", ""),
    "across a reshape": (lambda x, o, r: gn(x).reshape(4, -1, 4) * r[0, :4], "mul", ""),
    "broadcast by the add": (lambda x, o, r: bn(x[:, :1]) + o, "add", ""),
    "an unknown function": (lambda x, o, r: jax.nn.selu(bn(x)), "selu", ""),
}


@pytest.mark.parametrize("name", LEFT)
def test_left(name):
    function, cause, *fused = LEFT[name]
    assert cause in check(function, *fused)[0].left


def test_an_input_with_a_second_consumer_is_left():
    check(lambda x, o, r: (h := x + each(r), gn(h)), "")


def test_moments_and_a_norm_of_one_sum_both_take_its_bias():
    def shared(x, other, rows):
        z = x + rows[0]
        _, mean, var = jaxnorm.moments(z)
        return relu(jaxnorm.normalize(z, mean / 2, var + 1))

    check(shared, "", "pre-bias, relu")
    eqns = jax.make_jaxpr(fuse(shared))(*ARGS).eqns
    assert [e.params["roles"].count("pre_bias") for e in eqns if "roles" in e.params] == [1, 1]


def test_moments_leave_a_bias_whose_sum_is_stored_anyway():
    def kept(x, other, rows):
        return (z := x + rows[0]), jaxnorm.moments(z).var

    eqns = jax.make_jaxpr(fuse(kept))(*ARGS).eqns
    assert [e.params["roles"] for e in eqns if "roles" in e.params] == [("x",)]


def block(x, other, rows, **options):
    return relu(bn(x, **options) * rows[0] + other)


def on_mesh(function, check_vma=True):
    mesh, split = Mesh(jax.devices()[:2], ("d",)), jax.P("d")
    function = functools.partial(function, axis_name="d")
    return jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split, check_vma=check_vma)


def in_halves(transform):
    def wrap(function):
        mapped = transform(functools.partial(function, axis_name="d"), axis_name="d")
        return lambda *args: mapped(*(a.reshape(2, -1, *a.shape[1:]) for a in args))

    return wrap


TRANSFORMS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x, *a: lax.scan(lambda x, _: (f(x, *a), None), x, length=2)[0],
    "cond": lambda f: lambda x, *a: lax.cond(x.sum() < 1e9, f, lambda x, *a: x, x, *a),
    "vmap": lambda f: lambda x, o, r: jax.vmap(f, (0, 0, None))(*jnp.array([[x, o], [o, x]]), r),
    "named vmap": in_halves(jax.vmap),
    "pmap": in_halves(jax.pmap),
    "shard_map": on_mesh,
    "unchecked shard_map": functools.partial(on_mesh, check_vma=False),
}


@pytest.mark.filterwarnings("ignore:.*pmap")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_through_and_under_a_transform(name):
    transform = TRANSFORMS[name]
    check(transform(block), "modulation, residual, relu")
    under = functools.partial(both_ways, transform(fuse(block)))
    assert_close(under(*ARGS), both_ways(transform(block), *ARGS))
    assert [row.fused for row in explain(under, *ARGS)] == [("modulation", "residual", "relu")]


def test_in_a_while_loop():
    def loop(x):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, silu(bn(c[1]))), (0, x))

    assert [row.fused for row in explain(fuse(loop), X)] == [("silu",)]
    assert_close(fuse(loop)(X), loop(X))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["modulation", "transposes", "a bias before batch norm"])
def test_under_sharded_jit(name, axis_type):
    mesh = Mesh(jax.devices()[:2], ("d",), axis_types=(axis_type,))
    x, other = jax.device_put([X, OTHER], NamedSharding(mesh, jax.P("d")))
    with jax.set_mesh(mesh):
        check(*TAKEN[name], args=(x, other, ROWS))


def test_a_residual_that_would_shard_the_result_is_left():
    mesh = Mesh(jax.devices()[:2], ("d",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        args = jax.device_put(X, jax.P()), jax.device_put(OTHER, jax.P("d"))
        assert "sharded" in check(lambda x, other: bn(x) + other, "", args=args)[0].left


def test_the_program_is_that_of_fusing_by_hand():
    def by_hand(x, other):
        return bn(x, residual=other, activation="relu")

    texts = [
        jax.jit(functools.partial(both_ways, function)).lower(X, OTHER).compile().as_text()
        for function in (fuse(lambda x, other: relu(bn(x) + other)), by_hand)
    ]
    assert targets(texts[0]) == ["jaxnorm_forward", "jaxnorm_backward"]
    assert texts[0].count(" = ") == texts[1].count(" = ")


def test_a_custom_rule_around_a_norm_is_kept():
    @jax.custom_jvp
    def straight(x):
        return relu(bn(x))

    straight.defjvps(lambda tangent, _, x: tangent)
    check(straight, "", args=(X,), tolerance=0)


def test_python_values_pass_both_ways():
    token = object()

    @fuse
    def function(x, mode, *, repeats, token):
        """Its own."""
        assert (mode, type(repeats)) == ("train", int)
        return {"y": relu(bn(x)), "rest": (mode, repeats, None, token, x, 1.5)}

    result = function(X, "train", repeats=2, token=token)
    assert all(a is b for a, b in zip(result["rest"], ("train", 2, None, token, X), strict=False))
    assert type(result["rest"][-1]) is float
    assert (function.__name__, function.__doc__) == ("function", "Its own.")
    assert_close(result["y"], relu(bn(X)))


def test_effects_keep_their_order():
    seen = []

    def note(name, value):
        jax.debug.callback(lambda _: seen.append(name), value, ordered=True)

    def function(x, other):
        y, moments = jaxnorm.batch_norm(x)
        note("mean", moments.mean)
        note("other", other)
        return y + jnp.sin(other), relu(bn(other))

    report = explain(fuse(function), X, OTHER)
    assert [row.fused for row in report] == [(), ("relu",)]
    assert "order of effects" in report[0].left
    assert not seen
    jax.block_until_ready(jax.jit(fuse(function))(X, OTHER))
    jax.effects_barrier()
    assert seen == ["mean", "other"]


def test_a_norm_does_not_wait_for_an_input_that_is_donated_meanwhile():
    def function(x):
        x = jnp.sin(x)
        return bn(x) + jax.jit(jnp.cos, donate_argnums=0)(x)

    assert_close(fuse(function)(X), function(X))


def test_an_eager_call_compiles_nothing_the_second_time():
    function, compiled = fuse(jax.jit(block)), []
    function(*ARGS)

    def listener(event, *args, **kwargs):
        compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    function(*ARGS)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in compiled if "backend_compile" in event]


def test_around_a_gradient_it_warns_once():
    def loss(x):
        return relu(bn(x)).sum()

    misplaced = fuse(jax.jit(jax.grad(loss)))
    with pytest.warns(UserWarning, match=r"jax.grad\(jaxnorm.fuse\(loss\)\)") as caught:
        results = misplaced(X), misplaced(X)
    assert len(caught) == 1
    assert_close(results[1], jax.grad(loss)(X))
    with warnings.catch_warnings(action="error"):
        assert_close(fuse(jax.grad(fuse(jax.jit(loss))))(X), results[0])


def test_with_jit_disabled_and_on_threads():
    results = []
    threads = [threading.Thread(target=lambda: results.append(fuse(block)(*ARGS))) for _ in "ab"]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    with jax.disable_jit():
        results.append(fuse(block)(*ARGS))
    assert_close(results, [block(*ARGS)] * 3)


def test_with_symbolic_sizes():
    def function(x, rows):
        return silu(gn(x + each(rows)).reshape(x.shape[0], -1, 8) * rows[:, None])

    types = jax.export.symbolic_args_specs((X, ROWS), ("b, ...", "b, _"))
    assert explain(fuse(function), *types)[0].fused == ("pre-bias", "modulation", "silu")
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxnorm_forward")]
    program = jax.export.export(jax.jit(fuse(function)), disabled_checks=allowed)(*types)
    assert_close(program.call(X, ROWS), function(X, ROWS))


@pytest.mark.parametrize("function", [fuse, explain])
def test_what_is_no_function_is_refused(function):
    with pytest.raises(TypeError, match=r"fn must be a function.*got ndarray"):
        function(X)


def test_constant_results_stay_arrays():
    def function():
        return jnp.array(False), jnp.array(1.5), jnp.zeros((), jnp.bfloat16), jax.random.key(0)

    for ours, theirs in zip(fuse(function)(), function(), strict=True):
        assert isinstance(ours, jax.Array) and jax.typeof(ours) == jax.typeof(theirs)
