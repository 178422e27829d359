"""The package as users get it: by pip, with no constraints, in a new environment, and run outside the checkout.

JAXPAR_TEST_PYTHON names another Python than that of the tests.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = [pytest.mark.external, pytest.mark.timeout(900)]


def from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True)
    return next((tmp_path / "dist").glob("*.whl"))


def from_git(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is no git repository")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_a_wheel, pytest.param(from_git, marks=pytest.mark.exhaustive)])
def test_an_installed_copy_runs_digits(tmp_path, source):
    ours = ("PYTHONPATH", "PIP_CONSTRAINT", "XLA_", "JAX_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}

    def run(python, *arguments):
        return subprocess.check_output([python, *arguments], cwd=tmp_path, env=environment, text=True)

    run(os.environ.get("JAXPAR_TEST_PYTHON", sys.executable), "-m", "venv", "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-compile", source(tmp_path))

    homes = run(python, "-c", "import experiments, jaxpar; print(experiments.__file__, jaxpar.__file__)").split()
    assert all(home.startswith(str(tmp_path)) for home in homes)
    result = json.loads(run(python, "-m", "experiments", "digits", "--devices", "4", "--out", "run", "--json"))
    print(result, run(python, "-m", "jaxpar", "doctor"))
    assert result["accuracy"] >= 0.97
