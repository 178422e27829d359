"""Rules of the layout that import-linter can't express."""

import ast
import importlib
import subprocess
import sys

import jaxpar
from tests.conftest import ROOT

SOURCES = ("jaxpar", "experiments", "benchmarks", "examples")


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
    return first in (*jaxpar.__all__, "__version__")


def test_experiments_use_only_public_names():
    used = {name for path in (ROOT / "experiments").rglob("*.py") for name in names_from_jaxpar(path)}
    used = {name for name in used if name.startswith("jaxpar.")}
    assert "jaxpar.Trainer" in used
    assert [name for name in used if not is_public(name)] == []


def is_beyond_reach(name, importer):
    """A module may import private names of its own package and of those around it, but of no other."""
    parts = name.split(".")
    private = [place for place, part in enumerate(parts) if part.startswith("_") and not part.endswith("__")]
    return parts[0] in ("jaxpar", "experiments") and any(tuple(parts[:at]) != importer[:at] for at in private)


def test_no_import_reaches_into_another_packages_private_modules():
    assert is_beyond_reach("jaxpar.data._loader.Loader", ("jaxpar", "trainer"))
    assert not is_beyond_reach("jaxpar.data._loader.Loader", ("jaxpar", "data", "_shards"))
    sources = [path for top in SOURCES for path in (ROOT / top).rglob("*.py")]
    found = [(path.relative_to(ROOT), name) for path in sources for name in names_from_jaxpar(path)]
    assert [(str(path), name) for path, name in found if is_beyond_reach(name, path.parent.parts)] == []


def test_importing_jaxpar_and_its_launcher_loads_no_jax():
    script = "import sys, jaxpar.__main__, jaxpar.cluster; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
