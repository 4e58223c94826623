"""A forked child has none of its parent's threads, so an engine there would wait for ever."""

import os

_first_pid: int | None = None


def is_forked() -> bool:
    return _first_pid not in (None, os.getpid())


def refuse_after_fork() -> None:
    global _first_pid
    if is_forked():
        raise RuntimeError(
            "this process was forked after an engine started, and has none of its threads: "
            'start processes with multiprocessing\'s "spawn"'
        )
    _first_pid = os.getpid()
