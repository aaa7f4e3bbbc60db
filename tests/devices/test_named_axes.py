"""Statistics merged along named axes: pmap, shard_map and vmap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from hlo import collectives
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from trial import Trial

import jaxnorm

CPUS = jax.devices("cpu")


def line(size):
    return Mesh(CPUS[:size], ("d",))


def spread(route, function):
    """Maps `function` over the leading axis of its arguments, under the name "d"."""
    if route == "vmap":
        return jax.jit(jax.vmap(function, axis_name="d"))
    if route == "pmap":
        return lambda *args: jax.pmap(function, "d", devices=CPUS[: len(args[0])])(*args)

    def on_shard(*args):
        return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], args)))

    return jax.jit(
        lambda *args: jax.shard_map(
            on_shard,
            mesh=line(len(args[0])),
            in_specs=P("d"),
            out_specs=P("d"),
            check_vma=route == "shard_map",
        )(*args)
    )


each_route = pytest.mark.parametrize("route", ["pmap", "shard_map", "unchecked", "vmap"])


def formula(x, scale, bias, mask, axis_name):
    """Batch norm with SiLU, as a user would write it."""

    def total(values):
        return lax.psum(jnp.where(mask, values, 0).sum(0), axis_name)

    count = total(jnp.ones_like(x))
    mean = total(x) / count
    var = total((x - mean) ** 2) / count
    return jax.nn.silu((x - mean) * lax.rsqrt(var + 1e-5) * scale + bias), (mean, var)


def ours(x, scale, bias, mask, axis_name):
    y, moments = jaxnorm.batch_norm(
        x, scale, bias, mask=mask, activation="silu", axis_name=axis_name
    )
    return y, moments[1:]


def data(devices=4):
    rng = np.random.default_rng(0)
    x = rng.normal(1, 2, (devices, 5, 3)).astype(np.float32)
    mask = rng.random((devices, 5, 1)) < 0.7
    mask[1] = False
    return x, *rng.normal(1, 0.3, (2, 3)).astype(np.float32), mask


def score(y, moments):
    return jnp.sin(y).sum() + (moments[0] * moments[1]).sum()


def assert_close(actual, expected):
    jax.tree.map(functools.partial(assert_allclose, rtol=2e-5, atol=2e-5), actual, expected)


@each_route
@pytest.mark.parametrize(
    ("values", "mean", "var"),
    [
        ([[0, 0, 0], [10, np.nan, np.nan]], 2.5, 18.75),
        ([[1, 3], [np.nan, np.nan]], 2, 1),
        ([[1], [3]], 2, 1),
        ([[9999], [10001]], 10000, 1),
    ],
    ids=["unequal counts", "empty device", "one value each", "cancellation"],
)
def test_ragged_devices(implementation, route, values, mean, var):
    x = np.float32(values)[..., None]
    real = ~np.isnan(x)
    y, moments = spread(
        route, lambda x, mask: jaxnorm.batch_norm(x, mask=mask, epsilon=0, axis_name="d")
    )(x, real)
    assert_array_equal(np.reshape(moments, (3, 2)).T, [[real.sum(), mean, var]] * 2)
    assert_allclose(np.asarray(y)[real], (x[real] - mean) / var**0.5, rtol=1e-6)


@each_route
@pytest.mark.parametrize(("mean", "data"), [(1e3, "outliers"), (1e6, "normal")])
def test_a_large_mean(implementation, route, mean, data):
    trial = Trial("batch", (4, 30000, 4), mean=mean, data=data, scale=None, bias=None)
    operands, dy, norm = trial.problem()
    both_ways = spread(route, lambda x, dy: trial.both_ways({"x": x}, dy, axis_name="d"))
    results = both_ways(operands["x"], dy)
    trial.verify({name: results[name] for name in ("y", "dx")}, operands, dy, norm)


@each_route
@pytest.mark.parametrize("groups", [[[0, 1], [2, 3]], [[3, 0, 1], [2]]])
def test_subgroups(implementation, route, groups):
    x = np.float32([0, 2, 10, 12]).reshape(4, 1, 1)

    def loss(x, **options):
        y, moments = jaxnorm.batch_norm(x, epsilon=1, activation="silu", **options)
        return y.sum() + len(x) * moments.var.sum(), moments.mean

    dx, means = spread(
        route, lambda x: jax.grad(loss, has_aux=True)(x, axis_name="d", axis_index_groups=groups)
    )(x)
    for members in groups:
        assert_allclose(np.asarray(means)[members], x[members].mean(), rtol=1e-6)
        assert_close(np.asarray(dx)[members, 0], jax.grad(loss, has_aux=True)(x[members, 0])[0])


@each_route
def test_a_bad_value_stays_in_its_subgroup(implementation, route):
    groups = [[0, 1], [2, 3]]

    def loss(x):
        return (jaxnorm.batch_norm(x, axis_name="d", axis_index_groups=groups)[0] ** 3).sum()

    for result in spread(route, jax.value_and_grad(loss))(
        np.float32([0, 2, 9, np.nan])[:, None, None]
    ):
        assert_array_equal(np.isnan(result).ravel(), [False, False, True, True])


@each_route
@pytest.mark.parametrize("grad", ["inside", "outside"])
def test_gradients_equal_the_formula_s(implementation, route, grad):
    x, scale, bias, mask = data()

    def gradients(norm):
        def loss(x, scale, bias, mask):
            return score(*norm(x, scale, bias, mask, "d"))

        if grad == "inside":
            return spread(route, lambda x, m: jax.grad(loss, (0, 1, 2))(x, scale, bias, m))(x, mask)
        return jax.grad(
            lambda x, s, b: spread(route, lambda x, m: loss(x, s, b, m))(x, mask).sum(), (0, 1, 2)
        )(x, scale, bias)

    assert_close(gradients(ours), gradients(formula))


@pytest.mark.parametrize("route", ["shard_map", "vmap"])
@pytest.mark.parametrize(
    "trial",
    [
        Trial("batch", (4, 12, 8), dtype="bfloat16", residual="bfloat16", activation="relu"),
        Trial("batch", (4, 12, 5), scale="sample", mask="lengths", mean=1000.0),
        Trial("group", (3, 12, 6), groups=2, pre_bias="sample", mask="lengths", activation="silu"),
        Trial("instance", (3, 12, 6), dtype="float16", activation="leaky_relu"),
    ],
    ids=str,
)
def test_a_spatial_split_matches_the_oracle(backend, route, trial):
    operands, dy, norm = trial.problem()
    large = {name: array for name, array in operands.items() if array.ndim == 3}

    def whole(operands):
        small = {name: array for name, array in operands.items() if name not in large}

        def part(arrays):
            return trial.call(arrays | small, axis_name="d")[0]

        parts = {name: operands[name] for name in large}
        if route == "vmap":
            parts = jax.tree.map(lambda a: a.reshape(len(a), 4, 3, -1), parts)
            return jax.vmap(part, 1, 1, axis_name="d")(parts).reshape(dy.shape)
        mesh = Mesh(jax.devices(backend.device.platform)[:4], ("d",))
        return jax.shard_map(part, mesh=mesh, in_specs=P(None, "d"), out_specs=P(None, "d"))(parts)

    def both_ways(operands):
        y, pull_back = jax.vjp(whole, operands)
        gradients = pull_back(dy)[0]
        return {"y": y} | {f"d{k}": v for k, v in gradients.items() if k != "mask"}

    trial.verify(backend.run(both_ways, operands), operands, dy, norm)


@pytest.mark.parametrize("nesting", ["vmap, vmap", "mesh, vmap", "vmap, mesh", "mesh of two"])
@pytest.mark.parametrize("names", [("a", "b"), "a", "b"], ids=str)
def test_nested_names(implementation, nesting, names):
    x, scale, bias, _ = data(8)

    def nest(nesting, function):
        if nesting == "mesh of two":
            mesh, spec = Mesh(np.reshape(CPUS, (2, 4)), ("a", "b")), P("a", "b")
            return jax.shard_map(
                lambda x: function(x[0, 0])[None, None], mesh=mesh, in_specs=spec, out_specs=spec
            )
        outer, inner = nesting.split(", ")
        return level(outer, "a", 2, level(inner, "b", 4, function))

    def level(kind, name, size, function):
        if kind == "vmap":
            return jax.vmap(function, axis_name=name)
        return jax.shard_map(
            lambda x: function(x[0])[None],
            mesh=Mesh(CPUS[:size], (name,)),
            in_specs=P(name),
            out_specs=P(name),
            check_vma=False,  # with it, JAX has no psum over a vmap's name
        )

    def gradients(nesting, norm):
        def loss(x, scale):
            return nest(nesting, lambda x: score(*norm(x, scale, bias, True, names)))(x).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(x.reshape(2, 4, 5, 3), scale)

    assert_close(gradients(nesting, ours), gradients("vmap, vmap", formula))


@pytest.mark.parametrize("route", ["shard_map", "pmap"])
def test_the_gradient_under_given_statistics(implementation, route):
    def total(x):
        return jaxnorm.normalize(x, jnp.ones(3), jnp.full(3, 4.0), epsilon=0).sum()

    assert_array_equal(spread(route, jax.grad(total))(data()[0]), 0.5)


def test_replicated_input_stays_replicated(implementation):
    x, scale, *_ = data()

    def run(x, scale):
        y, moments = jaxnorm.batch_norm(x, scale[0], axis_name="d")
        return y, moments

    mapped = jax.shard_map(run, mesh=line(4), in_specs=(P(), P("d")), out_specs=(P("d"), P()))
    y, moments = jax.jit(mapped)(x[0], np.tile(scale, (4, 1)))
    assert_close(y, np.tile(jaxnorm.batch_norm(x[0], scale)[0], (4, 1)))
    assert_array_equal(moments.count, 20)


@each_route
def test_gradient_penalty(implementation, route):
    def penalty(x):
        def first_output(x):
            y, _ = jaxnorm.batch_norm(x, epsilon=0, axis_name="d")
            return jnp.where(lax.axis_index("d") == 0, y[0, 0], 0)

        return (jax.grad(first_output)(x) ** 2).sum()

    x = np.float32([[0, 1], [3, 7]])[..., None]
    expected = [0.02592, -0.00286, -0.0072, -0.01586]
    assert_allclose(spread(route, jax.grad(penalty))(x).ravel(), expected, atol=1e-5)
    outside = jax.grad(lambda x: spread(route, penalty)(x).sum())(x)
    assert_allclose(outside.ravel(), expected, atol=1e-5)


def third_derivative(route, norm):
    x, scale, bias, mask = data(2)

    def loss(x, mask):
        return score(*norm(x, scale, bias, mask, "d"))

    for _ in range(2):
        loss = functools.partial(lambda f, x, m: jnp.sin(jax.grad(f)(x, m)).sum(), loss)
    return spread(route, jax.grad(loss))(x, mask | (x[..., :1] > 1))


@pytest.mark.parametrize("route", ["shard_map", "unchecked", "vmap"])
def test_third_derivative(route):
    expected = third_derivative(route, formula)
    for implementation in ("native", "xla"):
        with jaxnorm.default_implementation(implementation):
            assert_close(third_derivative(route, ours), expected)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("groups", [None, [[0, 1, 2, 3], [4, 5, 6, 7]]], ids=["all", "groups"])
def test_one_small_collective_each_way(implementation, check_vma, groups):
    channels = 16

    def forward(x):
        return jaxnorm.batch_norm(x, activation="relu", axis_name="d", axis_index_groups=groups)[0]

    def compiled(function):
        mapped = jax.shard_map(
            function, mesh=line(8), in_specs=P("d"), out_specs=P("d"), check_vma=check_vma
        )
        return jax.jit(mapped).lower(jnp.ones((16, 100, channels), jnp.bfloat16)).compile()

    table = ("all-reduce", 8 * 4 * channels * 4)
    assert collectives(compiled(forward)) == [table]
    both = compiled(jax.grad(lambda x: (forward(x) ** 2).sum()))
    first, (kind, size) = collectives(both)
    assert first == table and kind == "all-reduce" and size <= table[1]
    if implementation == "native":
        assert size == (2 if groups else 1) * 2 * channels * 4
        passes = ["moments", "apply", "backward_reduce", "backward_apply"]
        assert targets(both.as_text()) == [f"jaxnorm_{name}" for name in passes]


def test_unbound_name_says_to_drop_it(implementation):
    with pytest.raises(ValueError, match="plain jit, drop axis_name"):
        jax.jit(lambda x: jaxnorm.batch_norm(x, axis_name="d"))(jnp.ones((2, 2)))


@pytest.mark.parametrize(
    "groups", [[[0, 1], [1, 2, 3]], [[0, 1]], [0, 1, 2, 3], [[0, 1, 2, 3], []]]
)
def test_groups_must_partition_the_axis(groups):
    with pytest.raises(ValueError, match="each index below 4 once"):
        spread("vmap", lambda x: jaxnorm.moments(x, axis_name="d", axis_index_groups=groups))(
            jnp.ones((4, 2, 2))
        )


def test_a_mean_that_the_members_of_a_vmap_share_has_one_gradient(implementation):
    def first_mean(x):
        def member(scale):
            return jaxnorm.batch_norm(x, scale, axis_name="d")[1].mean

        return jax.vmap(member)(jnp.float32([[1], [2], [3]]))[0, 0]

    mapped = jax.shard_map(first_mean, mesh=line(4), in_specs=P("d"), out_specs=P())
    assert_array_equal(jax.jit(jax.grad(mapped))(jnp.arange(8.0)[:, None]), np.full((8, 1), 0.125))


@each_route
def test_a_huge_constant_beside_a_device_that_is_wholly_masked(implementation, route):
    x, mask = np.full((4, 3, 2), 1e20, np.float32), np.arange(4)[:, None, None] > 0
    y = spread(route, lambda x, mask: jaxnorm.batch_norm(x, mask=mask, axis_name="d")[0])(x, mask)
    assert_array_equal(y, 0)


@pytest.mark.parametrize("shape", [(256, 512), (6, 8, 5, 4)])
def test_a_vmap_of_the_axis_name_is_the_batched_call(shape):
    def batched(x, scale, **options):
        return jaxnorm.batch_norm(x, scale, axis=1, activation="relu", **options)[0]

    def member(x, scale):
        return batched(x[None], scale, axis_name="b")[0]

    def step(norm, x, scale, dy):
        y, pull_back = jax.vjp(norm, x, scale)
        return y, *pull_back(dy)

    x, dy = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    args = x, np.linspace(1, 2, shape[1], dtype=np.float32), dy
    mapped, whole = (
        jax.jit(functools.partial(step, norm)).lower(*args).compile()
        for norm in (jax.vmap(member, (0, None), axis_name="b"), batched)
    )
    assert targets(mapped.as_text()) == ["jaxnorm_forward", "jaxnorm_backward"]
    temporary = [each.memory_analysis().temp_size_in_bytes for each in (mapped, whole)]
    assert temporary[0] <= temporary[1]
    for actual, expected in zip(mapped(*args), whole(*args), strict=True):
        assert_array_equal(actual, expected)
