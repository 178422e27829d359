"""`python -m jaxpar COMMAND`."""

import sys
from pathlib import Path

import tyro

from jaxpar._errors import InputError, check_choice
from jaxpar.cluster._launch import Launch, launch

_USAGE = """usage: python -m jaxpar COMMAND [--help]

commands:
  launch --processes P [OPTIONS] -- SCRIPT_OR_-m_MODULE ARGS...    run a program in several processes"""


def _launch(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    program = arguments[split + 1 :]
    if not program and not {"-h", "--help"} & set(arguments):
        raise InputError("Name the program after `--`: python -m jaxpar launch --processes 2 -- train.py ARGS")
    options = tyro.cli(Launch, args=arguments[:split], prog="python -m jaxpar launch")
    if not program[0].startswith("-") and not Path(program[0]).exists():
        raise InputError(f"There is no script {program[0]}. After `--`, name a Python file or `-m MODULE`.")
    return launch(options, program)


def main(arguments: list[str]) -> int:
    commands = {"launch": _launch}
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE)
        return 0
    try:
        check_choice("command", arguments[0], commands)
        return commands[arguments[0]](arguments[1:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
