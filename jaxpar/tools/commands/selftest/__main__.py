"""One part of the self-test. Each check's result goes to the parent as a line of JSON."""

import json
import os
import sys
import traceback
from typing import Any

import jaxpar
from jaxpar.storage import strict_json
from jaxpar.tools.commands.selftest import FAILED


def main(part: str, options: dict[str, Any]) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints stays out of the results.

    def send(check: str, result: dict[str, Any]) -> None:
        print(strict_json({"check": check} | {name: _shown(x) for name, x in result.items()}), file=results, flush=True)

    try:
        jaxpar.init(**options)
        from jaxpar.tools.commands.selftest import checks

        kind, *arguments = part.split(" with ")
        for name, check in getattr(checks, kind)(*arguments):
            try:
                send(name, check())
            except Exception as error:
                send(name, _failure(error))
    except Exception as error:
        send("the start", _failure(error))


def _failure(error: Exception) -> dict[str, Any]:
    return {"status": FAILED, "reason": f"{type(error).__name__}: {error}"[:500], "traceback": traceback.format_exc()}


def _shown(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
