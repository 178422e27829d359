"""The package as users get it, run outside the checkout. Its dependencies come from the environment of the tests."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.external


def from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True)
    return next((tmp_path / "dist").glob("*.whl"))


def from_git(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is no git repository")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_an_installed_copy_runs_digits(tmp_path, source):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source(tmp_path)], check=True
    )

    def run(*arguments):
        options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
        return subprocess.check_output([sys.executable, *arguments], **options)

    homes = run("-c", "import experiments, jaxpar; print(experiments.__file__, jaxpar.__file__)").split()
    assert all(home.startswith(str(site)) for home in homes)
    assert json.loads(run("-m", "experiments", "digits", "--devices", "2", "--epochs", "2", "--json"))["accuracy"] > 0.5
