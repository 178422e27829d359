"""TensorBoard event files, written without TensorFlow."""

import struct
import time
from collections.abc import Mapping
from typing import Any

from jaxpar.report._records import curve_values
from jaxpar.storage import Location, Log


class EventFile:
    """The scalars of one `fit`. Its first event tells TensorBoard to drop what an earlier one logged past `step`."""

    def __init__(self, folder: Location, step: int | None) -> None:
        from tensorboardX.proto import event_pb2  # Here, since a run with no folder needn't load protobuf.
        from tensorboardX.record_writer import masked_crc32c

        seconds, rest = divmod(time.time_ns(), 10**9)
        self._events, self._checksum = event_pb2, masked_crc32c
        self.file = Log(folder, f"events.out.tfevents.{seconds:010d}.{rest:09d}.jaxpar")
        self._write(file_version="brain.Event:2")
        if step is not None:
            self._write(step=step + 1, session_log={"status": event_pb2.SessionLog.START})

    def add(self, kind: str, record: Mapping[str, Any]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in curve_values(kind, record).items()]
        self._write(step=int(record["step"]), summary={"value": scalars})

    def _write(self, **fields: Any) -> None:
        """tensorboardX's own writer would make the step loop wait for the disk."""
        event = self._events.Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        self.file.append(b"".join(part + struct.pack("<I", self._checksum(part)) for part in parts))
