"""Runs `python -m experiments` in tests."""

import json
import subprocess
import sys

import pytest

from experiments.shared.cli import main


def strict_json(line):
    return json.loads(line, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def run(capsys, *arguments):
    """Runs in this process, on the tests' eight devices, and returns the final metrics."""
    status = main([*map(str, arguments), "--json"])
    output = capsys.readouterr()
    assert status == 0, output.err
    return strict_json(output.out.splitlines()[-1])


def refusal(capsys, *arguments):
    """The message for bad input."""
    assert main(list(map(str, arguments))) == 2
    output = capsys.readouterr()
    assert not output.out and output.err.count("error: ") == 1
    return output.err


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=240)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
