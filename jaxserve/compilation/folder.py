"""Where jaxserve keeps what it can rebuild."""

import os
import tempfile
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("JAXSERVE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxserve"


def write_entry(path: Path, content: bytes) -> None:
    """A rename is atomic, so a process that races this one never sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
