"""What is measured. Each section yields rows: a table's name, a label, and figures by contender."""

import argparse
import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from flax import linen as nn

import jaxnorm.linen
from benchmarks import agreement, cases, contenders, device_time, models
from benchmarks.contenders import Work
from benchmarks.timing import Runner, interleaved

Row = dict[str, object]
LAYERS = ("jaxnorm", "fuse", "unfused", "flax")
CLOCKS = {"host": interleaved, "device": device_time.interleaved}


def _row(table: str, label: str, unit: str, figures: dict[str, float], **more: object) -> Row:
    return {"table": table, "label": label, "unit": unit, "figures": figures, **more}


def _times(runners: dict[str, Runner], options: argparse.Namespace) -> dict[str, float]:
    return CLOCKS[options.clock](runners, options.rounds)


def _runners(work: Work, names: list[str]) -> dict[str, Runner]:
    arrays = work.arrays()
    return {name: contenders.runner(name, work, arrays) for name in names}


def _timed(table: str, work: Work, runners: dict[str, Runner], options: argparse.Namespace) -> Row:
    label, more = f"{work.case.label} {work.dtype}", {}
    agreement.check(runners, work.dtype, label)
    if options.platform == "gpu" and work.mode == "train":
        from jaxnorm import _cuda

        more["case"] = dataclasses.asdict(work.case)
        more["tiers"] = {}  # forward and backward; a forced tier may have fallen to the next
        for name in runners.keys() & {"jaxnorm", *contenders.TIERS}:
            runners[name](1)
            more["tiers"][name] = [_cuda.last_tier(op) for op in (0, 1)]
    figures = _times(runners, options)
    return _row(
        table,
        label,
        "ms",
        figures,
        bytes=work.case.size * jax.numpy.dtype(work.dtype).itemsize,
        **more,
    )


def _layers(
    table, mode, options, *, shapes=None, bare=False, dtypes=None, skip=()
) -> Iterator[Row]:
    names, works = [name for name in options.contenders if name not in skip], []
    for case in shapes or cases.CASES[options.platform]:
        if options.match not in case.label or (mode == "inference" and case.norm != "batch"):
            continue
        if bare:
            case = dataclasses.replace(case, activation=None, residual=False)
        works += [Work(case, dtype, mode, options.platform) for dtype in dtypes or options.dtypes]
    for first in range(0, len(works), options.jobs):
        together = works[first : first + options.jobs]
        with ThreadPoolExecutor(options.jobs) as pool:  # it ends before anything is timed
            compiled = pool.map(_runners, together, [names] * len(together))
        for work, runners in zip(together, compiled, strict=True):
            yield _timed(table, work, runners, options)


def train(options):
    return _layers(cases.TRAINING, "train", options)


def bare(options):
    return _layers("forward and backward, bare", "train", options, bare=True, skip=["unfused"])


def forward(options):
    yield from _layers("forward, with the activation", "forward", options, skip=["unfused", "xla"])
    yield from _layers("forward, bare", "forward", options, bare=True, skip=["unfused", "xla"])


def inference(options):
    skip = ["unfused", "xla"]
    if options.platform == "cpu":  # where "jaxnorm" is the default, which is plain JAX
        options = argparse.Namespace(
            **vars(options) | {"contenders": [*options.contenders, "native"]}
        )
    return _layers("inference", "inference", options, skip=skip)


def float16(options):
    skip = ["unfused", "xla"]
    return _layers("forward and backward, float16", "train", options, dtypes=["float16"], skip=skip)


def smooth(options):
    """The activations that cost the most arithmetic, on the types that move the fewest bytes."""
    shapes = [
        dataclasses.replace(case, model=f"{name}, {case.model}", activation=name)
        for name in ("silu", "gelu")
        for case in cases.CASES[options.platform]
        if case.activation == "silu" or case.model == "detection"
    ]
    table, halves = "forward and backward, half precision", ["bfloat16", "float16"]
    skip = set(options.contenders) - {"jaxnorm", "floor"}
    return _layers(table, "train", options, shapes=shapes, dtypes=halves, skip=skip)


def odd(options):
    table = "forward and backward, odd shapes"
    return _layers(table, "train", options, shapes=cases.ODD_CASES, skip=["unfused", "xla"])


def rows(options):
    shapes, skip = cases.ROW_CASES[options.platform], ["unfused", "xla"]
    yield from _layers(cases.ROWS, "train", options, shapes=shapes, skip=skip)
    table = "forward, layer and RMS norm"
    shapes = [*(case for case in shapes if not case.add), cases.DECODING]
    yield from _layers(table, "forward", options, shapes=shapes, skip=skip)


def odd_rows(options):
    table, skip = f"{cases.ROWS}, odd shapes", ["unfused", "xla"]
    return _layers(table, "train", options, shapes=cases.ODD_ROW_CASES, skip=skip)


def drawn(options):
    for kind in ("channels", "rows", "odd"):
        table, shapes = f"forward and backward, drawn: {kind}", cases.drawn(kind, options.seed)
        yield from _layers(table, "train", options, shapes=shapes, skip=["unfused", "xla"])


def _block_runner(
    block: type[models.Block], layers: str, x: jax.Array, implementation: str | None
) -> Runner:
    with jaxnorm.default_implementation(implementation):
        step, args = models.training_step(block, layers, x)
        return contenders.jax_runner(step, *args)


def blocks(options):
    gpu = options.platform == "gpu"
    # Each contender's layers and implementation.
    entrants = {name: (name, None) for name in LAYERS}
    if gpu:
        entrants |= {"jaxnorm": ("jaxnorm", "native"), "default": ("jaxnorm", None)}
    for block, shape in [
        (models.Bottleneck, (128 if gpu else 8, 56, 56, 256)),
        (models.UNetBlock, (8, 64, 64, 320) if gpu else (2, 64, 64, 128)),
    ]:
        for dtype in options.dtypes:
            x = jax.random.normal(jax.random.key(0), shape, dtype)
            runners = {
                name: _block_runner(block, layers, x, implementation)
                for name, (layers, implementation) in entrants.items()
            }
            label = f"{block.__name__} {'x'.join(map(str, shape))} {dtype}"
            yield _row("a block's training step", label, "ms", _times(runners, options))
            memory = {name: runner.compiled.memory_analysis() for name, runner in runners.items()}
            peaks = {
                name: (m.temp_size_in_bytes + m.argument_size_in_bytes + m.output_size_in_bytes)
                / 1e6
                for name, m in memory.items()
            }
            yield _row("a block's peak memory", label, "MB", peaks)


def scaling(options):
    for base, axes in cases.SCALING:
        grown = {"base": base}
        for name, axis in axes.items():
            shape = tuple(size * 10 if i == axis else size for i, size in enumerate(base.shape))
            grown[f"10x {name}"] = dataclasses.replace(base, shape=shape)
        works = {k: Work(case, "float32", "train", options.platform) for k, case in grown.items()}
        runners = {k: contenders.runner("jaxnorm", w, w.arrays()) for k, w in works.items()}
        times = _times(runners, options)
        figures = {name: 1e6 * times[name] / case.size for name, case in grown.items()}
        yield _row("time per element", f"{base.label} float32", "ns", figures)


def overheads(options):
    x = jax.numpy.ones((2, 4, 4, 32))

    def eager(layer):
        variables = layer.init(jax.random.key(0), x)
        return lambda calls: [
            jax.block_until_ready(layer.apply(variables, x, mutable=True)) for _ in range(calls)
        ]

    runners = {"jaxnorm": eager(jaxnorm.linen.BatchNorm(False)), "flax": eager(nn.BatchNorm(False))}
    runners["function"] = lambda calls: [
        jax.block_until_ready(jaxnorm.batch_norm(x)) for _ in range(calls)
    ]
    yield _row("one eager call", "BatchNorm 2x4x4x32", "ms", interleaved(runners, options.rounds))

    images = jax.numpy.ones((2, 64, 64, 3))
    steps = {name: models.training_step(models.FiftyLayers, name, images) for name in LAYERS}
    seconds = {name: [] for name in steps}
    for _ in range(2):
        for name, (step, args) in steps.items():
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(step).lower(*args).compile()
            seconds[name].append(time.perf_counter() - start)
    figures = {name: min(times) for name, times in seconds.items()}
    yield _row("tracing and compiling", "training step, 52 norm layers", "s", figures)


SECTIONS = {
    section.__name__: section
    for section in (
        train,
        bare,
        forward,
        inference,
        float16,
        smooth,
        odd,
        rows,
        odd_rows,
        drawn,
        blocks,
        scaling,
        overheads,
    )
}
