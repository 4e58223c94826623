"""XLA profiles. A trace opens in XProf, and its `perfetto_trace.json.gz` in Perfetto."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from jaxserve.errors import StartupError
from jaxserve.utils.checks import require_local

logger = logging.getLogger(__name__)

host_phase = jax.profiler.TraceAnnotation
"""Names a stretch of host work in a trace. It costs under a microsecond while none is recorded."""


def make_profile_folder(folder: Path) -> None:
    require_local(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"can't make the profile folder {folder}: {error.strerror}") from error


@contextmanager
def profile_into(folder: Path) -> Iterator[None]:
    make_profile_folder(folder)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing every Python call would slow what is measured.
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        yield
    logger.info("Wrote a profile under %s", folder)
