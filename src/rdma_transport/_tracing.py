"""Turns the core's records into a timeline for Perfetto, and into debug logging."""

import contextlib
import itertools
import json
import logging
import os
import re
import tempfile
import threading
import time
from typing import Any, NamedTuple, Protocol

from rdma_transport._errors import ConfigError, logger
from rdma_transport._members import Members

_INTERVAL = 0.05

message_logger = logger.getChild("messages")


class Record(NamedTuple):
    """A message, `sent` or `received`, or the start or end of a `send`, `recv` or `collective`."""

    kind: str
    time: float
    peer: int | None
    scope: str
    key: str
    step: int | None
    number: int
    size: int
    message: str
    path: str
    outcome: str | None


class _Engine(Protocol):
    def start_trace(self) -> None: ...
    def take_records(self) -> tuple[list[Record], int]: ...


def _details(record: Record) -> dict[str, Any]:
    details: dict[str, Any] = {
        "scope": record.scope,
        "key": record.key,
        # As text, since a viewer would round a 64-bit number.
        "step": "" if record.step is None else str(record.step),
        "number": record.message and record.number,
        "bytes": record.size,
        "path": record.path,
        "outcome": record.outcome,
    }
    return {name: value for name, value in details.items() if value}


class _Timeline:
    """A JSON array of trace events. Viewers accept it unclosed, as a killed process leaves it."""

    def __init__(self, folder: str, members: Members) -> None:
        stem = re.sub(r"[^\w.]+", "-", members.name)
        try:
            os.makedirs(folder, exist_ok=True)
            # A restarted member must not overwrite the record of how its predecessor ended.
            self._file, self.path = tempfile.mkstemp(".json", f"{stem}.", folder)
        except OSError as error:
            raise ConfigError(f"no trace can be written in {folder}: {error.strerror}") from None
        self._members = members
        self._process = members.rank + 1
        self._epoch = time.time() - time.monotonic()
        # By peer's rank and direction: the name and number of the latest track.
        self._tracks: dict[tuple[int, bool], tuple[str, int]] = {}
        self._guest_tracks = itertools.count()
        self._write("[" + json.dumps(self._label("process_name", members.name)))

    def _write(self, text: str) -> None:
        # Unbuffered, so that a forked child has nothing to write again.
        rest = memoryview(text.encode())
        while rest:
            rest = rest[os.write(self._file, rest) :]

    def _label(self, kind: str, name: str, track: int = 0) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": self._process, "tid": track, "args": {"name": name}}

    def _events(self, record: Record) -> list[dict[str, Any]]:
        details = _details(record)
        moment = round((self._epoch + record.time) * 1e6, 1)
        event = {"ts": moment, "pid": self._process, "tid": self._process, "args": details}
        if record.peer is not None:
            details["peer"] = self._members.name_of(record.peer)
        if record.peer is None or not record.message:
            event["ph"] = "b" if record.outcome is None else "e"
            whole = record.kind == "collective"
            event["name"] = record.key if whole else f"{record.kind} {record.key}"
            return [
                {
                    **event,
                    "cat": "collective" if whole else "transfer",
                    "id2": {"local": hex(record.number)},
                }
            ]

        outward = record.kind == "sent"
        name = f"{'to' if outward else 'from'} {details['peer']}"
        known, track = self._tracks.get((record.peer, outward), ("", 0))
        events = []
        if known != name:
            track = self._new_track(record.peer, outward)
            self._tracks[record.peer, outward] = name, track
            events.append(self._label("thread_name", name, track))
        return [
            *events,
            {**event, "ph": "i", "name": record.message, "cat": record.kind, "tid": track},
        ]

    def _new_track(self, peer: int, outward: bool) -> int:
        """Viewers take a thread's number to be unique among all processes."""
        size, rank = len(self._members.names), self._members.rank
        if peer < size:
            return 1 + size + 2 * (rank * size + peer) + outward
        return 1 + size + 2 * size * size + next(self._guest_tracks) * size + rank

    def add(self, records: list[Record]) -> None:
        events = (event for record in records for event in self._events(record))
        self._write("".join(f",\n{json.dumps(event)}" for event in events))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._write("]\n")
        os.close(self._file)


class Tracer:
    """Idle unless `folder` is given or the messages' logger is at the debug level."""

    def __init__(self, engine: _Engine, members: Members, folder: str | None) -> None:
        self._engine = engine
        self._members = members
        self._timeline = _Timeline(folder, members) if folder else None
        self._stopping = threading.Event()
        self._collecting = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="rdma_transport trace", daemon=True)
        if self._timeline or message_logger.isEnabledFor(logging.DEBUG):
            engine.start_trace()
            try:
                self._thread.start()
            except RuntimeError:
                if self._timeline:
                    self._timeline.close()
                raise

    def stop(self) -> None:
        """Writes out what is left."""
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            self.flush()
        self.flush()
        if self._timeline:
            self._timeline.close()

    def flush(self) -> None:
        """Writes out the records so far."""
        with self._collecting:
            self._collect()

    def _collect(self) -> None:
        records, dropped = self._engine.take_records()
        if dropped:
            logger.warning(
                "%s: the trace lacks %d records, which came faster than they could be written",
                *(self._members.name, dropped),
            )
        if message_logger.isEnabledFor(logging.DEBUG):
            for record in records:
                self._log(record)
        if self._timeline:
            self._add(self._timeline, records)

    def _log(self, record: Record) -> None:
        if not record.message or record.peer is None:
            return
        details = "".join(f" {name}={value}" for name, value in _details(record).items())
        direction = "to" if record.kind == "sent" else "from"
        message_logger.debug(
            "%s %s %s %s %s%s",
            *(self._members.name, record.kind, record.message, direction),
            *(self._members.name_of(record.peer), details),
        )

    def _add(self, timeline: _Timeline, records: list[Record]) -> None:
        try:
            timeline.add(records)
        except OSError as error:
            logger.warning(
                "%s: the trace %s ends here: %s", self._members.name, timeline.path, error
            )
            timeline.close()
            self._timeline = None
