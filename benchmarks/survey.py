"""Prints what `fuse` finds in published models, which are traced and not run."""

import argparse
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxnorm
from benchmarks import frameworks
from jaxnorm._fuse.report import Report

KERAS = ["ResNet50", "ResNet50V2", "DenseNet121", "InceptionV3", "Xception", "MobileNetV2"]
KERAS += ["MobileNetV3Small", "EfficientNetB0", "EfficientNetV2B0", "ConvNeXtTiny"]
HAIKU = ["ResNet50", "MobileNetV1"]
VISION, TEXT = (1, 3, 224, 224), (1, 16)
TRANSFORMERS = {
    **dict.fromkeys(["ResNet", "RegNet", "ViT", "Beit", "Dinov2"], VISION),
    **dict.fromkeys(["Bert", "GPT2", "Llama", "Mistral", "Gemma", "Bloom"], TEXT),
}


def _of_model(make: Callable[..., frameworks.Model], name: str) -> Report:
    model = make(name=name)
    x = jax.ShapeDtypeStruct((2, *model.shape), np.float32)
    return jaxnorm.explain(jaxnorm.fuse(model.forward), model.params, model.state, x)


def _of_transformers(name: str) -> Report:
    import transformers

    config, shape = getattr(transformers, f"{name}Config")(), TRANSFORMERS[name]
    model = getattr(transformers, f"Flax{name}Model")(config, _do_init=False)
    x = jax.ShapeDtypeStruct(shape, np.int32 if shape == TEXT else np.float32)

    def forward(params, x):
        return model(x, params=params)

    return jaxnorm.explain(jaxnorm.fuse(forward), model.params_shape_tree, x)


def _reports() -> Iterator[tuple[str, str, Callable[[], Report]]]:
    for name in KERAS:
        yield "keras", name, functools.partial(_of_model, frameworks.keras_application, name)
    for name in HAIKU:
        yield "haiku", name, functools.partial(_of_model, frameworks.haiku_net, name)
    for name in TRANSFORMERS:
        yield "transformers", name, functools.partial(_of_transformers, name)


def main() -> None:
    argparse.ArgumentParser(prog="make survey", description=__doc__).parse_args()
    print("| Library | Model | Norms | With an activation or an add | Missed |")
    print("| --- | --- | ---: | ---: | ---: |")
    for library, name, explain in _reports():
        report = explain()
        fused = sum(bool({*row.fused} - {"cast", "pre-bias"}) for row in report)
        print(
            f"| {library} | {name} | {len(report)} | {fused} | {len(report.missed)} |", flush=True
        )


if __name__ == "__main__":
    main()
