"""The weights of a jaxserve checkpoint. docs/checkpoints.md has the format."""

import json
import logging
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxserve.errors import StartupError
from jaxserve.models.files import read_json
from jaxserve.utils.checks import brief, is_integer

FORMAT_VERSION = 1
MANIFEST, ARRAYS = "jaxserve.json", "orbax"


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    crc32: int
    """Orbax checks its index, but not its values."""

    @staticmethod
    def of(tensor: np.ndarray) -> "Entry":
        content = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
        return Entry(tensor.shape, tensor.dtype.name, zlib.crc32(content.data))


class OrbaxFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, manifest = folder, read_json(path := folder / MANIFEST)
        if not (is_integer(version := manifest.get("format_version", 0)) and version >= 1):
            raise StartupError(f"{path} is damaged: its format_version is {brief(version)}")
        if version > FORMAT_VERSION:
            raise StartupError(
                f"{folder} has format version {version}, and this jaxserve reads up to "
                f"{FORMAT_VERSION}: upgrade it"
            )
        try:
            self.entries = {
                name: Entry(**entry | {"shape": tuple(entry["shape"])})
                for name, entry in manifest["tensors"].items()
            }
        except (KeyError, TypeError, AttributeError) as error:
            raise StartupError(f"{path} is damaged: {error!r}") from error

    @staticmethod
    def exist_in(folder: Path) -> bool:
        return (folder / MANIFEST).exists() or (folder / ARRAYS / "_METADATA").exists()

    def read(self, name: str) -> np.ndarray:
        damaged = f"{self._folder} is damaged, at {name}"
        with _orbax() as orbax:
            as_numpy = {name: orbax.RestoreArgs(restore_type=np.ndarray)}
            wanted = orbax.args.PyTreeRestore({name: 0}, as_numpy, partial_restore=True)
            try:
                path = (self._folder / ARRAYS).absolute()
                tensor = np.asarray(orbax.PyTreeCheckpointer().restore(path, args=wanted)[name])
            except Exception as error:  # TensorStore and each layer of Orbax raise their own.
                raise StartupError(f"{damaged}: {' '.join(str(error).split())[:200]}") from error
        if Entry.of(tensor) != self.entries[name]:
            raise StartupError(f"{damaged}: its checksum differs from the one in {MANIFEST}")
        return tensor


def write_orbax_files(folder: Path, tensors: Mapping[str, np.ndarray]) -> None:
    # On a thread that Ctrl-C waits for. Orbax's own would write on into a folder being removed.
    with _orbax() as orbax, ThreadPoolExecutor(1) as writer:
        save = orbax.PyTreeCheckpointer().save
        writer.submit(save, (folder / ARRAYS).absolute(), dict(tensors)).result()
    entries = {name: Entry.of(tensor)._asdict() for name, tensor in tensors.items()}
    manifest = {"format_version": FORMAT_VERSION, "tensors": entries}
    (folder / MANIFEST).write_text(json.dumps(manifest))


@contextmanager
def _orbax() -> Iterator[Any]:
    """Orbax logs through absl, which would give a root logger with no handler one of its own."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        import orbax.checkpoint

        yield orbax.checkpoint
    finally:
        logging.root.removeHandler(placeholder)
