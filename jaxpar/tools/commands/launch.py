from pathlib import Path

import tyro

from jaxpar._errors import InputError
from jaxpar.cluster import Launch, launch


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    program = arguments[split + 1 :]
    if not program and not {"-h", "--help"} & set(arguments):
        raise InputError("Name the program after `--`: python -m jaxpar launch --processes 2 -- train.py ARGS")
    options = tyro.cli(Launch, args=arguments[:split], prog="python -m jaxpar launch")
    if not program[0].startswith("-") and not Path(program[0]).exists():
        raise InputError(f"There is no script {program[0]}. After `--`, name a Python file or `-m MODULE`.")
    return launch(options, program)
