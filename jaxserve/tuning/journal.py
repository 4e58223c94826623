"""Keeps each finished measurement, so that an interrupted run goes on where it was."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxserve.errors import InputFileError
from jaxserve.models.files import read_json

_FORMAT_VERSION = 2
_FILE = "journal.json"


class Journal:
    def __init__(self, folder: Path, question: str, seconds: float) -> None:
        """`question` stands for the model, its settings, the trace and the targets."""
        self._path = folder / _FILE
        self._content: dict[str, Any] = {"format_version": _FORMAT_VERSION, "question": question}
        if self._path.exists():
            stored = read_json(self._path)
            if any(stored.get(key) != value for key, value in self._content.items()):
                raise InputFileError(
                    f"{folder} holds a run with other inputs: give another --output"
                )
            self._content = stored
        elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputFileError(
                f"{folder} is neither empty nor an earlier run: give another --output"
            )
        self._results = self._content.setdefault("results", {})
        self._start = time.monotonic() - sum(entry["seconds"] for entry in self._results.values())
        self.deadline = self._start + seconds
        self._save()

    def __contains__(self, key: str) -> bool:
        return key in self._results

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def last_duration(self) -> float:
        return [0, *(entry["seconds"] for entry in self._results.values())][-1]

    def remember(self, key: str, measure: Callable[[], Any]) -> Any:
        if key not in self:
            start, result = time.monotonic(), measure()
            if time.monotonic() >= self.deadline:  # Cut short, so a run with more time tries again.
                return result
            self._results[key] = {"result": result, "seconds": time.monotonic() - start}
            self._save()
        return self._results[key]["result"]

    def _save(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            (draft := self._path.with_suffix(".new")).write_text(json.dumps(self._content))
            draft.replace(self._path)
        except OSError as error:
            raise InputFileError(f"can't write {self._path}: {error.strerror}") from error
