"""The manual's examples run. A page's Python blocks share one namespace."""

import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys

import pytest

import jaxnorm

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page):
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        if "import nnx" in example:  # Flax's NNX can lag behind the newest JAX
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        if "import haiku" in example:  # and so can Haiku
            pytest.importorskip("haiku", exc_type=ImportError)
        exec(compile(example, page.name, "exec"), namespace)


def test_a_server_with_no_jaxnorm_runs_only_the_plain_export():
    namespace = {"__name__": "__main__"}
    exec("\n".join(examples(ROOT / "docs/serving.md")), namespace)
    server = (
        "import sys, jax, numpy;"
        "program = jax.export.deserialize(bytearray(sys.stdin.buffer.read()));"
        "print(program.call(numpy.ones((3, 8), 'float32')).shape, 'jaxnorm' in sys.modules)"
    )
    plain, with_kernels = (
        subprocess.run(
            [sys.executable, "-c", server],
            input=namespace[name],
            capture_output=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for name in ("plain", "with_kernels")
    )
    assert plain.stdout == b"(3, 2) False\n"
    assert b"jaxnorm_forward" in with_kernels.stderr


@pytest.mark.parametrize("name", jaxnorm.__all__)
def test_public_names_are_documented(name):
    assert getattr(jaxnorm, name).__doc__
    # As code, in a page of the reference.
    code = rf"`(jaxnorm\.)?{name}(`|\()"
    assert any(re.search(code, page.read_text()) for page in PAGES[1:])


def test_the_version_is_the_installed_one():
    assert jaxnorm.__version__ == importlib.metadata.version("jaxnorm")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor
