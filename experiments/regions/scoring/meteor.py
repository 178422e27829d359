"""METEOR 1.5, by the Java program that comes with pycocoevalcap.

The package's own wrapper isn't used: it hangs once the program has failed, and aligns a pair anew for each group.
"""

import functools
import importlib.util
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

log = logging.getLogger("jaxpar.experiments")

Pair = tuple[str, str]  # What was said, and its reference.

_JAVA_OPTIONS = ("-Xmx2G", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US")


def meteor(groups: Mapping[str, Sequence[Pair]]) -> dict[str, float]:
    """Each group's score. If the program is absent or fails, there are none, and the log says why."""
    java, package = shutil.which("java"), importlib.util.find_spec("pycocoevalcap")
    if java is None or package is None:
        log.info("METEOR is left out: it needs %s.", "the meteor extra, jaxpar[meteor]" if java else "Java on the PATH")
        return {}
    jar = Path(next(iter(package.submodule_search_locations or ""))) / "meteor/meteor-1.5.jar"
    command = [java, *_JAVA_OPTIONS, "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
    log.info("Computing METEOR. --no-meteor leaves it out.")
    with tempfile.TemporaryFile("w+", errors="replace") as complaints:
        try:
            pipe = subprocess.PIPE
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=complaints, encoding="utf-8") as program:
                assert program.stdin and program.stdout
                return _scores(groups, program.stdin, program.stdout)
        except (OSError, ValueError) as error:  # The other scores may have taken hours.
            complaints.seek(0)
            log.warning("METEOR is left out, since %s failed: %s", java, complaints.read(500).strip() or error)
            return {}


def _scores(groups: Mapping[str, Sequence[Pair]], questions: IO[str], answers: IO[str]) -> dict[str, float]:
    def ask(*fields: str, lines: int = 1) -> str:
        print(" ||| ".join(field.replace("|||", "") for field in fields), file=questions, flush=True)
        return [answers.readline() for _ in range(lines)][-1].strip()

    @functools.cache
    def alignment(said: str, true: str) -> str:
        return ask("SCORE", true, said)

    # EVAL answers with each pair's score, and then with that of their summed statistics.
    return {
        name: float(ask("EVAL", *(alignment(*pair) for pair in pairs), lines=len(pairs) + 1))
        for name, pairs in groups.items()
    }
