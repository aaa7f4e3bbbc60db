"""One call, described as data, and held against the oracle forward and backward."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle

import jaxnorm


@dataclasses.dataclass(frozen=True)
class Trial:
    norm: str  # "batch", "group", "instance", "layer", "rms", or "given" for `normalize`
    shape: tuple[int, ...]
    axis: int = -1
    groups: int | None = None
    dtype: str = "float32"
    activation: str | None = None
    # "channel", "sample", "row" (shape [1, C]) or None
    scale: str | None = "channel"
    bias: str | None = "channel"
    pre_bias: str | None = None
    statistics: str = "channel"  # of "given"
    parameter_dtype: str | None = None
    residual: str | None = None  # its type
    out: str | None = None
    mask: str | None = None  # "random", "lengths", "samples", "sparse" or "elements"
    add: bool = False  # x is the sum of two operands
    epsilon: float = 1e-5
    mean: float = 0.5
    std: float = 1.0
    data: str = "normal"  # or "ramp", "outliers" (the first rows), "cancelled" (by pre_bias)
    seed: int = 0

    def __str__(self):
        changed = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[2:]
            if getattr(self, field.name) != field.default
        ]
        return ",".join([self.norm, "x".join(map(str, self.shape)), *changed])

    def arrays(self):
        """The operands channels-last, each with x's rank."""
        rng = np.random.default_rng(self.seed)
        sizes = list(self.shape)
        channels = sizes.pop(self.axis)
        shape, ones = (*sizes, channels), (1,) * len(sizes)
        small = self.parameter_dtype or ("float64" if self.dtype == "float64" else "float32")

        def parameter(kind, center, spread, dtype=small):
            rows = (shape[0], *ones[1:]) if kind == "sample" else ones
            values = center + spread * rng.uniform(-1, 1, (*rows, channels))
            return values.astype(jnp.dtype(dtype))

        x = rng.standard_normal(shape) + rng.uniform(-1, 1, channels)
        rows = x.reshape(-1, channels)
        rows = rows.T if self.norm in ("layer", "rms") else rows
        if self.data == "ramp":
            rows += np.linspace(-30, 30, len(rows))[:, None]
        elif self.data == "outliers":
            rows[: rng.integers(1, 9)] += 300
        arrays = {"x": (self.mean + self.std * x).astype(jnp.dtype(self.dtype))}
        if self.scale:
            arrays["scale"] = parameter(self.scale, 0.5, 1)
        if self.bias:
            arrays["bias"] = parameter(self.bias, 0, 1)
        if self.pre_bias:
            center = -self.mean if self.data == "cancelled" else 0
            arrays["pre_bias"] = parameter(self.pre_bias, center, self.std)
        if self.norm == "given":
            wide = "float64" if self.dtype == "float64" else "float32"
            arrays["mean"] = parameter(self.statistics, self.mean, self.std, wide)
            arrays["var"] = parameter(self.statistics, self.std**2, self.std**2 / 2, wide)
        if self.residual:
            arrays["residual"] = rng.standard_normal(shape).astype(jnp.dtype(self.residual))
        if self.mask == "samples":
            arrays["mask"] = rng.random((shape[0], *ones)) < 0.6
        elif self.mask == "lengths":
            positions = np.arange(np.prod(sizes[1:], dtype=int)).reshape(1, *sizes[1:], 1)
            arrays["mask"] = positions < rng.integers(0, positions.size + 1, (shape[0], *ones))
        elif self.mask == "elements":
            arrays["mask"] = rng.random(shape) < 0.7
        elif self.mask:
            arrays["mask"] = rng.random((*sizes, 1)) < (0.7 if self.mask == "random" else 0.03)
        return arrays

    def to_call(self, name, array):
        """From the oracle's form to the one that the function takes."""
        if name.removeprefix("d") in ("x", "y", "residual", "mask", "addend", "total"):
            return np.moveaxis(array, -1, self.axis)
        name = name.removeprefix("d")
        kind = self.statistics if name in ("count", "mean", "var") else getattr(self, name)
        return array.reshape(-1) if kind == "channel" else array.reshape(-1, array.shape[-1])

    def call(self, operands, **options):
        """y, with the moments for batch norm."""
        options |= {"axis": self.axis, "epsilon": self.epsilon, "activation": self.activation}
        options |= {"dtype": self.out and jnp.dtype(self.out)}
        if self.norm == "batch":
            y, moments = jaxnorm.batch_norm(**operands, **options)
            return y, moments._asdict()
        if self.add:
            y, total = getattr(jaxnorm, f"add_{self.norm}_norm")(**operands, **options)
            return (y, total), {"total": total}
        if self.norm == "group":
            return jaxnorm.group_norm(**operands, num_groups=self.groups, **options), {}
        function = getattr(jaxnorm, "normalize" if self.norm == "given" else f"{self.norm}_norm")
        return function(**operands, **options), {}

    def both_ways(self, operands, dy, **options):
        """Every result and gradient, by name."""
        fixed = {name: operands[name] for name in operands.keys() & {"mask"}}
        moving = {name: array for name, array in operands.items() if name not in fixed}
        y, pull_back, moments = jax.vjp(
            lambda arrays: self.call(arrays | fixed, **options), moving, has_aux=True
        )
        y = y[0] if self.add else y
        return {"y": y, **moments, **{f"d{k}": v for k, v in pull_back(dy)[0].items()}}

    def problem(self):
        """The operands, dy, and the oracle that knows the answers."""
        arrays = self.arrays()
        x = arrays["x"]
        pooled = self.norm == "batch" or (self.norm == "given" and self.statistics == "channel")
        on_rows, rng = self.norm in ("layer", "rms"), np.random.default_rng(self.seed + 1)
        terms = (
            {"addend": (self.std * rng.standard_normal(x.shape)).astype(x.dtype)}
            if self.add
            else {}
        )
        norm = oracle.Norm(
            arrays | {"x": sum(terms.values(), x)},
            axes=() if on_rows else tuple(range(0 if pooled else 1, x.ndim - 1)),
            group=x.shape[-1] // (self.groups or 1) if on_rows or self.groups else 1,
            centered=self.norm != "rms",
            epsilon=self.epsilon,
            activation=self.activation,
        )
        # Correlated with x and not centred, so that the statistics' share of dx is not small.
        dy = rng.standard_normal(x.shape) + 0.5 + np.tanh(norm.normalized).astype(float) / 2
        dy = np.where(norm.near_kink(), 0, dy).astype(jnp.dtype(self.out or self.dtype))
        norm.pull_back(dy)
        operands = {name: self.to_call(name, array) for name, array in (arrays | terms).items()}
        if self.add:
            dtotal = (rng.uniform(-1, 1, x.shape) * norm.gradient_size).astype(x.dtype)
            norm.add_stream(dtotal)
            return operands, (self.to_call("y", dy), self.to_call("y", dtotal)), norm
        return operands, self.to_call("y", dy), norm

    def verify(self, results, operands, dy, norm):
        assert results["y"].dtype == (dy[0] if self.add else dy).dtype
        if self.add:
            np.testing.assert_array_equal(results["total"], operands["x"] + operands["addend"])
        for name, result in results.items():
            if name[1:] in operands:
                assert result.dtype == operands[name[1:]].dtype, name
            expected = norm.values[name]
            bound = np.broadcast_to(norm.bounds[name], expected.shape)
            oracle.assert_within(name, result, *(self.to_call(name, a) for a in (expected, bound)))

    def check(self, backend):
        operands, dy, norm = _problem(self)
        types = (self.dtype, self.residual, self.out, self.parameter_dtype)
        with (
            jax.enable_x64("float64" in types),
            jax.numpy_rank_promotion("raise"),
            jax.numpy_dtype_promotion("strict"),
        ):
            results = backend.run(_both_ways(self), operands, dy)
        self.verify(results, operands, dy, norm)


# Back ends take a trial in turn. JAX keeps a trace for as long as its function lives.
_problem = functools.lru_cache(maxsize=1)(Trial.problem)
_both_ways = functools.lru_cache(maxsize=1)(lambda trial: trial.both_ways)
