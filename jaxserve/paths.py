"""Where jaxserve keeps what it can rebuild."""

import os
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("JAXSERVE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxserve"
