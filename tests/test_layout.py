"""Rules of the layout that import-linter can't express."""

import ast
import importlib
import subprocess
import sys

import jaxpar
from tests.conftest import ROOT


def names_from_jaxpar(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node).partition("(")[0]


def is_public(name):
    _, first, *rest = name.split(".")
    if first in jaxpar._PACKAGES and rest:
        return rest[0] in importlib.import_module(f"jaxpar.{first}").__all__
    return first in jaxpar.__all__


def test_experiments_use_only_public_names():
    used = {name for path in (ROOT / "experiments").rglob("*.py") for name in names_from_jaxpar(path)}
    used = {name for name in used if name.startswith("jaxpar.")}
    assert "jaxpar.Trainer" in used
    assert [name for name in used if not is_public(name)] == []


def test_importing_jaxpar_and_its_launcher_loads_no_jax():
    script = "import sys, jaxpar.__main__, jaxpar.cluster; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
