"""Weights & Biases."""

import uuid
from collections.abc import Sequence
from typing import Any

from jaxpar.report._trackers import Connection, Line, Note, Tracker


class WandB(Tracker):
    """Sends a run's lines to Weights & Biases. Put it among the `callbacks`. A resumed run continues the same one.

    Args:
        **options: For `wandb.init`, such as `entity`, `name`, `tags` or `mode`. The name defaults to the run folder's.
    """

    _PACKAGE = "wandb"

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__()
        self._options = {"project": project, **options}

    def _connect(self, note: Note, name: str | None, config: dict[str, Any]) -> Connection:
        import wandb

        known = note.read()
        options: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "name": None if known else name, "resume": "allow"}
        options |= self._options | known.get("run", {})
        options |= {"config": config | (options.get("config") or {}), "allow_val_change": True, "reinit": "create_new"}
        run = wandb.init(**options)
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        return _Run(run, Note(None, self._PACKAGE) if run.disabled else note, known)


class _Run(Connection):
    """An offline run can't be asked what it holds, so the note says that too."""

    def __init__(self, run: Any, note: Note, known: dict[str, Any]) -> None:
        self._run, self._note = run, note
        place = {key: value for key in ("id", "project", "entity") if (value := getattr(run, key))}
        rows = max(known.get("rows", 0), run.step if run.resumed else 0)
        self._known = {"newest": {}, **known, "run": place, "rows": rows}
        note.write(self._known)

    def newest(self) -> dict[str, int]:
        return dict(self._known["newest"])

    def send(self, lines: Sequence[Line]) -> None:
        first, newest = self._known["rows"], {name: line.step for line in lines for name in line.values}
        known = self._known | {"rows": first + len(lines), "newest": self._known["newest"] | newest}
        self._note.write(known)  # First, so a kill in between can't lead to a step that is sent twice.
        self._known = known
        # W&B's own step must grow with each call, while a training step may have several lines.
        for row, line in enumerate(lines, first):
            self._run.log({**line.values, "step": line.step}, step=row, commit=True)

    def finish(self, interrupted: bool) -> None:
        self._run.finish(exit_code=int(interrupted))
