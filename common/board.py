"""Scalars for TensorBoard."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from .files import cannot_write


class Board:
    """Continues after `step`: TensorBoard hides what an earlier start logged beyond it.

    SummaryWriter's thread dies on a full disk, and its caller then waits forever. This writes
    directly.
    """

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder = folder
        with self._writing():
            folder.mkdir(exist_ok=True)
            self._file = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=f"{group}/{k}", simple_value=v) for k, v in metrics.items()]
        self._write(step, summary=Summary(value=values))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # only what a failed write has already reported
            self._file.close()

    def _write(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with self._writing():
            self._file.write_event(Event(wall_time=time.time(), step=step, **content))
            self._file.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._folder, error) from error
