"""Right values and error bounds, in NumPy with more digits than any kernel has.

Shares no code with the package. Arrays are channels-last, and broadcast against x.
"""

import ml_dtypes
import numpy as np


def ulp(values, dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = np.maximum(np.abs(values), float(info.smallest_normal)).astype(np.float64)
    return np.ldexp(float(info.eps), np.frexp(sizes)[1] - 1)


def assert_within(name, actual, expected, bound):
    actual = np.asarray(actual)
    assert actual.shape == expected.shape, name
    limit = bound + ulp(expected, actual.dtype)
    wide = actual.astype(np.float64)
    # Rounding to a narrow type may overflow.
    overflowed = np.isinf(wide) & (
        np.sign(wide) * expected + limit > float(ml_dtypes.finfo(actual.dtype).max)
    )
    both_nan = np.isnan(wide) & np.isnan(expected)
    excess = np.where(overflowed | both_nan, 0, np.abs(wide - expected) / limit)
    if not np.all(excess <= 1):
        worst = np.unravel_index(np.argmax(np.nan_to_num(excess, nan=np.inf)), excess.shape)
        raise AssertionError(
            f"{name}{list(map(int, worst))} is {actual[worst]}, not {expected[worst]}: "
            f"{excess[worst]:.3g} times the bound; {np.sum(~(excess <= 1))} of {excess.size} off"
        )


def sum_to(values, shape):
    return values.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


# Where the slope jumps.
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hard_swish": [-3, 3]}


def activate(name, z, leak=0.01):
    """The value and the slope, in z's type."""
    wide = z.dtype.type
    root_two_pi = np.sqrt(8 * np.arctan(wide(1)))
    if name in (None, "relu", "leaky_relu"):
        steep = z >= 0 if name == "leaky_relu" else z > 0
        slope = np.where(steep, 1, wide({None: 1, "relu": 0}.get(name, leak)))
        return z * slope, slope
    if name == "relu6":
        return np.clip(z, 0, 6), ((z > 0) & (z < 6)).astype(wide)
    if name == "elu":
        return np.where(z > 0, z, np.expm1(np.minimum(z, 0))), np.exp(np.minimum(z, 0))

    # The others are z times a gate.
    if name == "silu":
        gate = (1 + np.tanh(z / 2)) / 2
        gate_slope = gate * (1 - gate)
    elif name == "gelu":
        cubic = wide("0.044715")
        tanh = np.tanh(2 / root_two_pi * (z + cubic * z**3))
        gate, gate_slope = (1 + tanh) / 2, (1 - tanh**2) * (1 + 3 * cubic * z**2) / root_two_pi
    elif name == "gelu_exact":
        # NumPy has no erf. No term of this series cancels another.
        gate_slope = np.exp(-(z**2) / 2) / root_two_pi
        near = np.clip(z, -10, 10)
        series = 1
        for odd in range(341, 1, -2):
            series = 1 + series * near**2 / odd
        gate = np.where(abs(z) < 10, 0.5 + gate_slope * near * series, z > 0)
    elif name == "hard_swish":
        gate, gate_slope = np.clip(z + 3, 0, 6) / 6, (abs(z) < 3) / wide(6)
    else:
        assert name == "mish", name
        gate = np.tanh(np.logaddexp(0, z))
        gate_slope = (1 - gate**2) * (1 + np.tanh(z / 2)) / 2
    return z * gate, gate + z * gate_slope


class Norm:
    """`values` and `bounds` hold y and the statistics, and after `pull_back` the gradients."""

    def __init__(self, arrays, *, axes, group, epsilon, activation, leak=0.01, centered=True):
        """One statistic covers `axes` and `group` channels, unless mean and var are given."""
        double = arrays["x"].dtype == np.float64
        self.wide = np.longdouble if double else np.float64
        a = {name: np.asarray(array).astype(self.wide) for name, array in arrays.items()}
        self.arrays, self.axes, self.group, self.activation = a, axes, group, activation
        x = a["x"] + a.get("pre_bias", 0)
        self.valid = np.broadcast_to(a.get("mask", 1), x.shape)
        self.given, self.centered = "mean" in a, centered
        if self.given:
            count, mean, var = 1, a["mean"], a["var"]
        else:
            count = self.over_statistic(np.sum, self.valid)
            mean, size = np.zeros_like(count, self.wide), np.maximum(count, 1)
            for _ in range(2 * centered):  # the second takes out the first sum's rounding
                mean += self.over_statistic(np.sum, (x - mean) * self.valid) / size
            var = self.over_statistic(np.sum, (x - mean) ** 2 * self.valid) / size
        self.count = np.maximum(count, 1)
        self.std = std = np.sqrt(var + epsilon)
        self.inv_std = np.where(count > 0, 1 / std, 0)
        precision = 2**-29 if double else 1
        # The mean is carried with more digits than x has: twice as many, or long double's 11 more.
        mean_error = np.abs(mean) * (2e-7 * precision / 2**9 if double else 5e-12)
        self.t = np.maximum(5e-6 * precision, mean_error / std)
        self.normalized = (x - mean) * self.inv_std
        self.scale = a.get("scale", 1)

        summands = [self.normalized * self.scale, a.get("bias", 0), a.get("residual", 0)]
        self.z = z = sum(summands)
        size = np.maximum(1, np.abs(self.scale))
        for summand in summands:
            size = np.maximum(size, np.abs(summand))
        y, self.slope = activate(activation, z, leak)
        self.values = {"y": y, "count": count, "mean": mean, "var": var}
        self.bounds = {"y": self.t * size, "count": 0, "mean": self.t * std}
        self.bounds["var"] = 2e-6 * precision * var + mean_error**2
        if double:  # partial means are merged in long double too
            self.bounds["var"] += mean_error * std / 4

    def over_statistic(self, reduce, values):
        values = reduce(values, axis=self.axes, keepdims=True)
        groups = reduce(values.reshape(*values.shape[:-1], -1, self.group), axis=-1)
        return np.repeat(groups, self.group, axis=-1)

    def near_kink(self):
        near = np.zeros(self.z.shape, bool)
        for kink in KINKS.get(self.activation, ()):
            near |= np.abs(self.z - kink) <= self.bounds["y"]
        return near

    def pull_back(self, dy):
        dy = dy.astype(self.wide)
        self.g = g = dy * self.slope
        scaled = g * self.scale
        dx = scaled * self.inv_std
        weight = self.weight_of(self.normalized)
        size = self.over_statistic(np.max, np.abs(dy * self.scale))
        if not self.given:
            along_one = self.centered * self.over_statistic(np.sum, scaled) / self.count
            along_x = self.over_statistic(np.sum, scaled * self.normalized) / self.count
            dx = dx - self.valid * self.inv_std * (along_one + self.normalized * along_x)
            terms = self.over_statistic(np.sum, np.abs(dy * self.scale) * weight) / self.count
            size = np.maximum(size, terms)
        self.gradient_size = size * self.inv_std
        dx_bound = np.broadcast_to(self.t * self.gradient_size, dx.shape)
        self.dy_bound = dy_bound = self.t * np.abs(dy)
        gain = np.abs(self.scale * self.inv_std)
        terms = {
            "x": (dx, dx_bound),
            "residual": (g, self.t * np.maximum(np.abs(dy), size)),
            "scale": (g * self.normalized, dy_bound * weight),
            "bias": (g, dy_bound),
            # It is in x's units, and the whole group's dy reaches it.
            "pre_bias": (dx, self.over_statistic(np.mean, dy_bound * weight * gain) + 0 * dx),
            "mean": (-dx, dy_bound * gain),
            "var": (
                -dx * self.normalized * self.inv_std / 2,
                dy_bound * weight * gain * self.inv_std,
            ),
        }
        for name, (term, bound) in terms.items():
            if name in self.arrays:
                shape = self.arrays[name].shape
                self.values[f"d{name}"] = sum_to(term, shape)
                self.bounds[f"d{name}"] = sum_to(bound, shape)

    def add_stream(self, dtotal):
        """After `pull_back`, where x was a total whose own gradient is given."""
        self.values["total"], self.bounds["total"] = self.arrays["x"], 0
        self.values["dx"] = self.values["daddend"] = self.values["dx"] + dtotal.astype(self.wide)
        self.bounds["daddend"] = self.bounds["dx"]

    def add_sums_between_passes(self):
        """After `pull_back`, with a scale and a bias for each sample. See xla_ffi/call.h."""
        values, bounds = self.values, self.bounds
        cells = values["dbias"].shape
        # A statistic that counts nothing has no inv_std to divide by.
        deviation = self.arrays["x"] + self.arrays.get("pre_bias", 0) - values["mean"]
        values["grad_sum"], bounds["grad_sum"] = values["dbias"], bounds["dbias"]
        values["grad_dot"] = sum_to(self.g * deviation, cells)
        bounds["grad_dot"] = sum_to(
            self.dy_bound * self.std * self.weight_of(deviation / self.std), cells
        )
        values["deviation_sum"] = sum_to(self.valid * deviation, cells)
        bounds["deviation_sum"] = sum_to(self.valid * bounds["mean"], cells)
        gain = self.scale * self.inv_std
        values["dmean"] = -self.over_statistic(np.sum, gain * values["grad_sum"])
        values["dvar"] = (
            -self.over_statistic(np.sum, gain * values["grad_dot"]) * self.inv_std**2 / 2
        )
        bounds["dmean"] = bounds["dvar"] = 0  # only ever inputs

    def weight_of(self, normalized):
        """A masked position may lie far outside the statistics, which makes its terms larger."""
        return np.where((self.valid == 0) | self.given, np.maximum(1, abs(normalized)), 1)
