"""Writes a trace of what is served: lengths, times and salted hashes, and no text."""

import errno
import hashlib
import json
import logging
import os
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from jaxserve.engine.stats import FinishedCompletion, Stats
from jaxserve.errors import StartupError
from jaxserve.traces.recorded import OPENING
from jaxserve.utils.checks import require_local

logger = logging.getLogger(__name__)

_ID_BYTES = 6  # At most 15 digits, which a spreadsheet keeps.


def check_trace_file(path: Path) -> None:
    """A trace from an earlier run is added to. No other file is."""
    require_local(path)
    try:
        with path.open("a+b") as file:
            file.seek(0)
            if not OPENING.encode().startswith(file.read(len(OPENING))):
                raise StartupError(f"--record-trace: {path} holds something other than a trace")
    except OSError as error:
        raise StartupError(f"--record-trace: can't write {path}: {error.strerror}") from error


class TraceRecorder:
    def __init__(self, path: Path, block_size: int) -> None:
        self._path, self._block_size = path, block_size
        self._salt = os.urandom(32)  # It is never stored, so no guess at a text can be checked.
        self._epoch = time.time() - time.monotonic()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="jaxserve-trace")
        self._has_failed = False

    def observe(self, stats: Stats) -> None:
        if stats.finished:
            self._writer.submit(self._write, stats.finished)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, completions: list[FinishedCompletion]) -> None:
        try:
            with self._path.open("a+b", buffering=0) as file:
                for finished in completions:
                    _append(file, self._line(finished).encode())
        except OSError as error:
            if not self._has_failed:
                logger.error("Requests are missing from %s: %s", self._path, error.strerror)
            self._has_failed = True

    def _line(self, finished: FinishedCompletion) -> str:
        size, roots, ids = self._block_size, finished.cache_roots, []
        chain = hashlib.blake2b(ascii(roots).encode(), digest_size=_ID_BYTES, key=self._salt)
        for start in range(0, len(finished.prompt_token_ids), size):
            chain.update(array("i", finished.prompt_token_ids[start : start + size]))
            ids.append(int.from_bytes(chain.digest()))
        record = {
            "timestamp": round(1000 * (self._epoch + finished.arrival_time)),
            "input_length": len(finished.prompt_token_ids),
            "output_length": finished.num_generated,
            "block_size": size,
            "hash_ids": ids,
        }
        return json.dumps(record) + "\n"


def _append(file: BinaryIO, line: bytes) -> None:
    """All of it on a line of its own, or none."""
    end = file.seek(0, os.SEEK_END)
    if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
        line = b"\n" + line
    if file.write(line) < len(line):
        file.truncate(end)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
