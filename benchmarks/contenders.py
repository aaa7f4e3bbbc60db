"""One layer, as each library runs it."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import jaxnorm.linen
from benchmarks import agreement, rows
from benchmarks.cases import Case
from benchmarks.timing import Runner, runner_of
from jaxnorm._kernels import loader

GROUPS = 32
GROUP_EPSILON = 1e-6  # Flax's
TIERS = {"block": 1, "cluster": 2, "streaming": 3}


@dataclasses.dataclass(frozen=True)
class Work:
    case: Case
    dtype: str
    mode: str  # "train" (forward and backward), "forward" or "inference"
    platform: str = "cpu"

    def arrays(self) -> list[jax.Array]:
        """x and dy; then any residual, or an addend and the total's gradient."""
        count = 2 + self.case.residual + 2 * self.case.add
        keys = jax.random.split(jax.random.key(0, impl="rbg"), count)
        return [jax.random.uniform(key, self.case.shape, self.dtype, -1, 2) for key in keys]


def jax_runner(function: Callable, *args: object) -> Runner:
    compiled = jax.jit(function).lower(*args).compile()
    run = runner_of(compiled, args)
    run.compiled, run.once = compiled, lambda: compiled(*args)
    return run


def _row_step(
    work: Work, arrays: list[jax.Array], library: object, fused: bool
) -> tuple[Callable, tuple]:
    forward, params = rows.jax_forward(work.case, arrays[0], library, fused)

    def step(params, inputs, gradients):
        if work.mode != "train":
            return forward(params, *inputs)
        results, pull_back = jax.vjp(forward, params, *inputs)
        if work.platform == "gpu":  # as in `layer_step`
            results, gradients = jax.lax.optimization_barrier((results, gradients))
        # The addend's gradient is x's, which a network would not copy.
        return results, pull_back(gradients)[:2]

    return step, (params, arrays[::2], tuple(arrays[1::2]))


def layer_step(
    work: Work, arrays: list[jax.Array], library: object, fused: bool
) -> tuple[Callable, tuple]:
    """One call of the layer, and its arguments."""
    case = work.case
    if case.on_rows:
        return _row_step(work, arrays, library, fused)
    activation = getattr(jax.nn, case.activation) if case.activation else None
    options = {"dtype": work.dtype} | ({"activation": activation} if fused else {})
    if case.norm == "batch":
        layer = library.BatchNorm(work.mode == "inference", case.axis, **options)
    elif case.norm == "group":
        layer = library.GroupNorm(GROUPS, **options)
    else:
        layer = library.InstanceNorm(**options)
    state = dict(jax.jit(layer.init)(jax.random.key(0), arrays[0]))

    def forward(params, state, x, *residual):
        variables = state | {"params": params}
        extra = {"residual": residual[0]} if fused and residual else {}
        y, state = layer.apply(variables, x, mutable=["batch_stats"], **extra)
        if not fused:
            y = sum(residual, y)
            y = activation(y) if activation else y
        return y, state

    def step(params, state, x, dy, *residual):
        if work.mode != "train":
            return forward(params, state, x, *residual)
        y, pull_back, state = jax.vjp(
            lambda params, *inputs: forward(params, state, *inputs),
            params,
            x,
            *residual,
            has_aux=True,
        )
        if work.platform == "gpu":
            # As in a network, dy waits for y, so no fusion spans both directions, and XLA still
            # chooses what to keep. A program for each would have to keep all that autodiff names.
            y, dy = jax.lax.optimization_barrier((y, dy))
        return y, state, pull_back(dy)

    return step, (state.pop("params"), state, *arrays)


@jax.jit
def _sampled(array: jax.Array) -> jax.Array:
    return array.reshape(-1)[agreement.sample(array.size)]


def layer_runner(work: Work, arrays: list[jax.Array], library: object, fused: bool) -> Runner:
    step, args = layer_step(work, arrays, library, fused)
    run = jax_runner(step, *args)

    def outputs() -> list[np.ndarray]:
        like_x = [a for a in jax.tree.leaves(run.once()) if a.shape == work.case.shape]
        return [np.asarray(_sampled(a), np.float32) for a in like_x]

    run.outputs = outputs
    return run


def floor_runner(work: Work, arrays: list[jax.Array]) -> Runner:
    """Streams the compulsory bytes, as float32 so that nothing is converted."""
    x, dy, *residual = (jnp.ones(array.nbytes // 4) for array in arrays)
    if work.case.add:
        forward = jax_runner(lambda x, addend: (x + addend, x - addend), x, residual[0])
        backward = jax_runner(lambda x, dy, dtotal: x + dy + dtotal, x, dy, residual[1])
        return lambda calls: (forward(calls), backward(calls))
    forward = jax_runner(lambda x, *residual: sum(residual, -x), x, *residual)
    if work.mode != "train":
        return forward
    # Apart, or a GPU would read x once for both.
    backward = jax_runner(lambda x, dy: [x + dy, *([-dy] if residual else [])], x, dy)
    return lambda calls: (forward(calls), backward(calls))


def _torch_layer(work: Work, x, compiled: bool) -> tuple[Callable, list]:
    """`forward(x, *residual)`, which gives y in a tuple, and its parameters."""
    import torch

    case, channels = work.case, x.shape[1]
    if case.norm == "batch":
        layer = getattr(torch.nn, f"BatchNorm{max(x.ndim - 2, 1)}d")(channels)
    else:
        # Group norm is the faster way to instance norm, which copies channels-last input.
        groups = GROUPS if case.norm == "group" else channels
        layer = torch.nn.GroupNorm(groups, channels, GROUP_EPSILON)
    # Its GPU group norm wants parameters of x's type.
    layer.to(x.device, x.dtype if x.is_cuda and case.norm != "batch" else None)
    layer.train(work.mode != "inference")

    def forward(x, *residual):
        y = layer(x)
        if residual:
            y += residual[0]
        if not case.activation:
            return (y,)
        if compiled and case.activation == "relu" and not x.is_cuda:
            return (y.clamp_min(0),)  # Inductor's own ReLU keeps a mask, at many times the cost
        activation = getattr(torch.nn.functional, case.activation.replace("hard_", "hard"))
        # The others would keep a copy of their input.
        return (activation(y, inplace=True) if "relu" in case.activation else activation(y),)

    return forward, list(layer.parameters())


def torch_runner(work: Work, arrays: list[jax.Array], compiled: bool) -> Runner:
    import torch

    case, train = work.case, work.mode == "train"
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    tensors = [torch.from_dlpack(array).clone() for array in arrays]
    if case.on_rows:
        forward, parameters = rows.torch_forward(case, tensors[0])
    else:
        # A view with the channels second, which PyTorch treats as its channels-last format.
        tensors = [tensor.movedim(case.axis, 1) for tensor in tensors]
        forward, parameters = _torch_layer(work, tensors[0], compiled)
    inputs = [tensor.requires_grad_(train) for tensor in tensors[::2]]
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)

    def once() -> tuple:
        results = forward(*inputs)
        if not train:
            return results
        gradients = torch.autograd.grad(results, [*inputs, *parameters], tensors[1::2])
        # The addend's gradient is x's.
        return *results, *gradients[: 1 + case.residual]

    def run(calls: int) -> None:
        with torch.set_grad_enabled(train):
            for _ in range(calls):
                once()
        if device == "cuda":
            torch.cuda.synchronize()

    def outputs() -> list[np.ndarray]:
        with torch.set_grad_enabled(train):
            like_x = [
                a.detach() if case.on_rows else a.detach().movedim(1, case.axis) for a in once()
            ]
        return [a.reshape(-1)[agreement.sample(case.size)].float().cpu().numpy() for a in like_x]

    run.outputs = outputs
    return run


def kernel_runner(work: Work, arrays: list[jax.Array], *, fused=True, tier=None) -> Runner:
    # "native" fails, where the default would fall back and time something else.
    implementation = None if (work.mode, work.platform) == ("inference", "cpu") else "native"
    with jaxnorm.default_implementation(implementation):
        run = layer_runner(work, arrays, jaxnorm.linen, fused)
    if not tier:
        return run

    @contextlib.contextmanager
    def forced():  # a setting of the process, which the other contenders must not get
        loader.module("cuda").force_tier(TIERS[tier])
        yield
        loader.module("cuda").force_tier(0)

    in_tier = forced()(run)
    in_tier.outputs = forced()(run.outputs)
    return in_tier


def runner(name: str, work: Work, arrays: list[jax.Array]) -> Runner:
    # On a GPU the default route need not be the kernels, and it is what the import alone gets.
    if name == "default" or (name == "unfused" and work.platform == "gpu"):
        return layer_runner(work, arrays, jaxnorm.linen, fused=name == "default")
    if name in ("jaxnorm", "unfused", *TIERS):
        tier = name if name in TIERS else None
        return kernel_runner(work, arrays, fused=name != "unfused", tier=tier)
    if name in ("xla", "native"):
        with jaxnorm.default_implementation(name):
            return layer_runner(work, arrays, jaxnorm.linen, fused=True)
    if name == "flax":
        return layer_runner(work, arrays, nn, fused=False)
    if name == "floor":
        return floor_runner(work, arrays)
    return torch_runner(work, arrays, compiled={"torch": False, "compiled": True}[name])
