"""MLflow."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jaxpar._errors import InputError
from jaxpar.report._trackers import Connection, Line, Note, Tracker
from jaxpar.runs import flat


class MLflow(Tracker):
    """Sends a run's lines to MLflow. Put it among the `callbacks`. A resumed run continues the same one.

    Args:
        experiment: Its name; by default `MLFLOW_EXPERIMENT_NAME`, or "jaxpar". It is made if there is none.
        name: The run's; by default the run folder's.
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

    def _connect(self, note: Note, name: str | None, config: dict[str, Any]) -> Connection:
        import mlflow

        uri = self._uri or mlflow.get_tracking_uri()
        try:
            client = mlflow.MlflowClient(uri)
        except mlflow.MlflowException as error:
            raise InputError(f"set MLFLOW_TRACKING_URI to your server's address. MLflow says: {error}") from error
        run = _living_run(client, note.read().get("id"))
        if run is None:
            run = client.create_run(self._experiment_id(client), tags=self._tags, run_name=self._name or name)
            note.write({"id": run.info.run_id})
        connection = _Run(client, run.info.run_id, on_files=not re.match(r"(?!file:)[\w+-]{2,}:|databricks", uri))
        settings = connection.renamed({key.lstrip("."): value for key, value in flat(config, "").items()})
        # A parameter can't be changed, so it keeps its first value.
        new = [mlflow.entities.Param(key, str(x)[:500]) for key, x in settings.items() if key not in run.data.params]
        client.log_batch(run.info.run_id, params=new, synchronous=True)
        client.update_run(run.info.run_id, status="RUNNING")
        return connection

    def _experiment_id(self, client: Any) -> str:
        import mlflow

        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "jaxpar"
        try:
            found = client.get_experiment_by_name(name)
            return found.experiment_id if found else client.create_experiment(name)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # The runs of a sweep start together.
                raise
            return client.get_experiment_by_name(name).experiment_id


def _living_run(client: Any, run_id: str | None) -> Any:
    import mlflow

    try:
        run = run_id and client.get_run(run_id)
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run and run.info.lifecycle_stage == "active" else None


class _Run(Connection):
    def __init__(self, client: Any, run_id: str, *, on_files: bool) -> None:
        self._client, self._id = client, run_id
        # On files a name is a path, so "train/loss" would be in the way of "train/loss/box".
        self._separator = "." if on_files else "/"

    def renamed(self, values: dict[str, Any]) -> dict[str, Any]:
        """MLflow refuses most punctuation, and any name that isn't a plain path."""
        named: dict[str, Any] = {}
        for name, value in values.items():
            parts = re.sub(r"[^\w./ -]", "_", name[:200]).split("/")
            name = self._separator.join(re.sub(r"^\.+|^$", "_", part) for part in parts)
            while name in named:
                name += "_"
            named[name] = value
        return named

    def newest(self) -> dict[str, int]:
        return {metric.key: metric.step for metric in self._client.get_run(self._id).data.to_proto().metrics}

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(name, float(x), now, line.step) for line in lines for name, x in line.values.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def finish(self, interrupted: bool) -> None:
        self._client.set_terminated(self._id, "KILLED" if interrupted else "FINISHED")
