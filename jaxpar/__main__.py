"""`python -m jaxpar COMMAND`."""

import importlib
import os
import sys

from jaxpar._errors import InputError, check_choice

_COMMANDS = {
    "launch": ("--processes P -- SCRIPT_OR_-m_MODULE ARGS...", "run a program in several processes"),
    "inspect": ("RUN_OR_FOLDER", "list a run's checkpoints and metrics, or rank the runs in a folder"),
    "report": ("RUN_OR_FOLDER ...", "write a page about a run, or one that ranks and compares runs"),
    "digest": ("RUN [OTHER]", "print a checkpoint's digest, or name the first step and array at which two runs differ"),
    "export": ("RUN FILE", "write a run's weights as safetensors"),
    "doctor": ("", "show versions, devices and the cluster, and time a collective"),
    "selftest": ("--out FILE", "test and time jaxpar on this machine's devices, with no network"),
}


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: python -m jaxpar COMMAND [--help]\n\ncommands:")
        for name, (usage, meaning) in _COMMANDS.items():
            print(f"  {name} {usage}\n      {meaning}")
        return 0
    try:
        check_choice("command", arguments[0], _COMMANDS)
        return int(importlib.import_module(f"jaxpar.tools.commands.{arguments[0]}").main(arguments[1:]))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As under `| head`. Python's last flush would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
