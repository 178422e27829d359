"""What is particular to each tracker: how a run is opened there, and how lines are sent to it."""

import html
import io
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from jaxpar._errors import InputError
from jaxpar.report._trackers import Line, Note, Outcome, Tracker, TrackerRun
from jaxpar.runs import flat

_NEWEST = "jaxpar_step/"  # Under this prefix, a tracker's run holds the newest step of some of its curves.
_SERVER = r"(?!file:)[\w+-]{2,}:|databricks"


class WandB(Tracker):
    """Sends a run's lines to Weights & Biases. Put it among the `callbacks`. A resumed run continues the same one.

    Args:
        **options: For `wandb.init`, such as `entity`, `name`, `tags` or `mode`. The name defaults to `WANDB_NAME`, or
            else to the run folder's.
    """

    _PACKAGE = "wandb"

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__()
        self._options = {"project": project, **options}

    def _connect(self, note: Note, name: str | None, config: dict[str, Any]) -> TrackerRun:
        known, given = note.read(), self._options.get("id") or os.environ.get("WANDB_RUN_ID")
        if given and given not in (known.get("given"), known.get("run", {}).get("id")):
            known = {}
        elif known.get("superseded"):
            known = {"run": known["run"] | {"id": uuid.uuid4().hex[:12]}}
        name = None if "rows" in known else os.environ.get("WANDB_NAME") or name
        options: dict[str, Any] = {"name": name, "resume": "allow", **self._options}
        options |= known.get("run") or {"id": given or uuid.uuid4().hex[:12]}
        options |= {"config": config | (options.get("config") or {}), "allow_val_change": True, "reinit": "create_new"}
        run = self._library.init(**options)
        for hidden in ("step", f"{_NEWEST}*"):
            run.define_metric(hidden, hidden=True)
        run.define_metric("*", step_metric="step")
        return _WandBRun(self._library, run, Note(None, "") if run.disabled else note, known | {"given": given})


class _WandBRun(TrackerRun):
    """The note says which rows the client has been given. Those that it still held may be lost with their machine."""

    def __init__(self, wandb: Any, run: Any, note: Note, known: dict[str, Any]) -> None:
        self._wandb, self._run, self._note = wandb, run, note
        rows, newest, folders = known.get("rows", 0), known.get("newest", {}), known.get("folders", [])
        if run.offline:  # Then the rows are in the client's folders until somebody uploads them.
            own = str(Path(run.dir).parent.absolute())  # It is named by the second, so it may have a lost one's name.
            if own in folders or not all(Path(folder).exists() for folder in folders):
                rows, newest, folders = 0, {}, []
            folders = [*folders, own]
        else:  # The summary of a resumed run has the last value that the server got under each name.
            if (arrived := run.summary.get("_step", -1) + 1) < rows:
                newest = {name: min(step, run.summary.get(_marker(name), -1)) for name, step in newest.items()}
            rows = max(rows, arrived)
        place = {key: value for key in ("id", "project", "entity") if (value := getattr(run, key))}
        self._known: dict[str, Any] = known | {"run": place, "rows": rows, "newest": newest, "folders": folders}
        note.write(self._known)

    def newest(self) -> dict[str, int]:
        return dict(self._known["newest"])

    def send(self, lines: Sequence[Line]) -> None:
        first, newest = self._known["rows"], {name: step for step, values in lines for name in values}
        known = self._known | {"rows": first + len(lines), "newest": self._known["newest"] | newest}
        self._note.write(known)  # First, so a kill in between can't lead to a step that is sent twice.
        self._known = known
        # W&B's own step must grow with each call, while a training step may have several lines.
        for row, (step, values) in enumerate(lines, first):
            steps = dict.fromkeys(["step", *map(_marker, values)], step)
            self._run.log({name: self._shown(x) for name, x in values.items()} | steps, step=row, commit=True)

    def _shown(self, value: float | str | bytes) -> Any:
        if isinstance(value, str):
            return self._wandb.Html(f'<pre style="white-space: pre-wrap">{html.escape(value)}</pre>')
        return self._wandb.Image(Image.open(io.BytesIO(value))) if isinstance(value, bytes) else value

    def finish(self, outcome: Outcome) -> None:
        if outcome == "superseded":
            self._run.tags = (*(self._run.tags or ()), outcome)
        self._run.finish(exit_code=int(outcome == "interrupted"))


def _marker(name: str) -> str:
    """The name under which W&B is told a curve's newest step. Curves that come in the same lines share one."""
    first = name.partition("/")[0]
    return _NEWEST + (first if first in ("train", "epoch", "val", "end") else name)


class MLflow(Tracker):
    """Sends a run's lines to MLflow. Put it among the `callbacks`. A resumed run continues the same one.

    Args:
        experiment: Its name; it is made if there is none. By default `MLFLOW_EXPERIMENT_NAME`, `MLFLOW_EXPERIMENT_ID`
            or "jaxpar".
        name: The run's name; by default the run folder's. If `MLFLOW_RUN_ID` is set, that run gets the lines.
        tracking_uri: By default MLflow's own, such as `MLFLOW_TRACKING_URI`.
    """

    _PACKAGE = "mlflow"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._experiment, self._name, self._uri, self._tags = experiment, name, tracking_uri, dict(tags or {})

    def _connect(self, note: Note, name: str | None, config: dict[str, Any]) -> TrackerRun:
        mlflow, known, given = self._library, note.read(), os.environ.get("MLFLOW_RUN_ID")
        try:
            client = mlflow.MlflowClient(uri := self._uri or mlflow.get_tracking_uri())
        except mlflow.MlflowException as error:
            raise InputError(f"set MLFLOW_TRACKING_URI to your server's address. MLflow says: {error}") from error
        if given and given != known.get("given"):
            known = {"given": given}
            if (run := self._living_run(client, given)) is None:
                raise InputError(f"MLFLOW_RUN_ID is {given}, but that run doesn't exist or has been deleted.")
        elif (run := self._living_run(client, known.get("id"))) is None or known.get("superseded"):
            experiment = run.info.experiment_id if run else self._experiment_id(client)
            run = client.create_run(experiment, tags=self._tags, run_name=self._name or name)
        note.write({"id": run.info.run_id, "given": known.get("given")})
        os.environ.pop("MLFLOW_RUN_ID", None)  # As `mlflow.start_run` does, so that a second run gets its own.
        opened = _MLflowRun(mlflow, client, run.info.run_id, on_files=not re.match(_SERVER, uri))
        settings = opened.renamed({key.lstrip("."): value for key, value in flat(config, "").items()})
        # A parameter can't be changed, so it keeps its first value.
        new = [mlflow.entities.Param(key, str(x)[:500]) for key, x in settings.items() if key not in run.data.params]
        tags = [mlflow.entities.RunTag(key, str(value)) for key, value in self._tags.items()]
        client.log_batch(run.info.run_id, params=new, tags=tags, synchronous=True)
        client.update_run(run.info.run_id, status="RUNNING", name=self._name)
        return opened

    def _experiment_id(self, client: Any) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not self._experiment and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            if (found := client.get_experiment(given).name) != (name or found):
                raise InputError(f"MLFLOW_EXPERIMENT_ID names {found!r}, but MLFLOW_EXPERIMENT_NAME is {name!r}.")
            return given
        try:
            found = client.get_experiment_by_name(name := name or "jaxpar")
            return found.experiment_id if found else client.create_experiment(name)
        except self._library.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # The runs of a sweep start together.
                raise
            return client.get_experiment_by_name(name).experiment_id

    def _living_run(self, client: Any, run_id: str | None) -> Any:
        try:
            run = run_id and client.get_run(run_id)
        except self._library.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None


class _MLflowRun(TrackerRun):
    def __init__(self, mlflow: Any, client: Any, run_id: str, *, on_files: bool) -> None:
        self._metric, self._client, self._id = mlflow.entities.Metric, client, run_id
        # On files a name is a path, so "train/loss" would be in the way of "train/loss/box".
        self._separator = "." if on_files else "/"

    def renamed(self, values: dict[str, Any]) -> dict[str, Any]:
        """MLflow refuses most punctuation, and any name that isn't a plain path."""
        named: dict[str, Any] = {}
        for name, value in values.items():
            allowed = r"(?a)[^\w./ -]" if isinstance(value, bytes | dict) else r"[^\w./ -]"  # An image's is ASCII.
            parts = re.sub(allowed, "_", name[: 100 if isinstance(value, bytes | dict) else 200]).split("/")
            name = self._separator.join(re.sub(r"^\.+|^$", "_", part) for part in parts)
            while name in named:
                name += "_"
            named[name] = value
        return named

    def newest(self) -> dict[str, int]:
        data = self._client.get_run(self._id).data
        media = {key.removeprefix(_NEWEST): int(step) for key, step in data.tags.items() if key.startswith(_NEWEST)}
        return media | {metric.key: metric.step for metric in data.to_proto().metrics}

    def send(self, lines: Sequence[Line]) -> None:
        now, metrics = int(1000 * time.time()), []
        for step, name, value in ((step, *item) for step, values in lines for item in values.items()):
            if isinstance(value, bytes):
                self._client.log_image(self._id, Image.open(io.BytesIO(value)), key=name, step=step, synchronous=True)
            elif isinstance(value, str):
                self._client.log_text(self._id, value, f"texts/{name}/step-{step:09d}.txt")
            else:
                metrics.append(self._metric(name, float(value), now, step))
                continue
            self._client.set_tag(self._id, _NEWEST + name, step, synchronous=True)
        self._client.log_batch(self._id, metrics, synchronous=True)

    def finish(self, outcome: Outcome) -> None:
        if outcome == "superseded":
            self._client.set_tag(self._id, outcome, "true", synchronous=True)
        self._client.set_terminated(self._id, "FINISHED" if outcome == "finished" else "KILLED")
