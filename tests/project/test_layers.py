"""The package's folders are layers, and imports point down."""

import ast
import pathlib

import jaxnorm

LAYERS = [
    "_core",
    "_plain",
    "_kernels",
    "_norm",
    "_fold",
    "_api",
    "_layers",
    "_fuse",
]  # then the top


def height(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_imports_point_one_way():
    root = pathlib.Path(jaxnorm.__file__).parent
    imports = {
        (path.relative_to(root).parts[0], f"{node.module}.{alias.name}".split(".")[1])
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "jaxnorm"
        for alias in node.names
    }
    assert ("_norm", "_kernels") in imports
    assert not {(user, used) for user, used in imports if height(used) > height(user)}


def test_only_public_modules_are_at_the_top():
    names = {path.stem for path in pathlib.Path(jaxnorm.__file__).parent.glob("*.py")}
    assert names == {"__init__", "__main__", "linen", "nnx", "equinox", "keras"}
