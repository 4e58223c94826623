"""Compiled programs on disk, under keys that take no lowering.

JAX's own cache is keyed by the lowered program, and lowering a deep model takes seconds for each
bucket, under the interpreter's lock. So there are two kinds of file here. An executable is keyed by
its lowered text and its constants, and outlives changes that leave those alone. A pointer to it is
keyed by all that the lowering depends on.
"""

import copyreg
import hashlib
import logging
import math
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax._src import config as jax_config
from jax._src.layout import AutoLayout
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from jaxserve.compilation.fingerprint import SOURCE, fingerprint
from jaxserve.compilation.folder import cache_dir, write_entry

logger = logging.getLogger(__name__)

T = TypeVar("T")

MOST_BYTES = 4 * 2**30
"""Beyond this, the programs that were used longest ago are deleted."""

# JAX would unpickle a second copy of this singleton, whose types then match no others: a later
# `jax.grad` fails. This pickles it by its name.
copyreg.pickle(type(AutoLayout), lambda _: "AutoLayout")


class Pointer(NamedTuple):
    executable: str
    """Its file's name."""
    in_tree: Any
    out_tree: Any


@dataclass(frozen=True)
class ProgramCache:
    """The programs that follow from `facts`, on one mesh. With no facts, nothing is kept.

    A program is told from the others by its name and its arguments' shapes, so the `repr` of the
    facts must show whatever else its function depends on.
    """

    mesh: Mesh
    facts: object = None

    def jit(self, name: str, function: Callable[..., T]) -> Callable[..., T]:
        """As `jax.jit`, for a function whose arguments are arrays on the mesh."""
        programs: dict[object, Compiled] = {}

        def call(*arguments: Any) -> T:
            key = _signature(arguments)
            if key not in programs:
                lower = partial(jax.jit(function).lower, *arguments)
                programs[key] = self.prepare(name, arguments, lower)()
            return programs[key](*arguments)

        return call

    def prepare(
        self, name: str, arguments: Any, lower: Callable[[], Lowered], has_users_code: bool = False
    ) -> Callable[[], Compiled]:
        """Loads the program, or else lowers it. The rest of the work is left for any thread.

        No facts can say what a user's code does, so a program with any is always lowered.
        """
        if self.facts is None or not jax.config.jax_enable_compilation_cache:
            return lower().compile
        signature = _signature(arguments)
        pointer_file = None
        if not has_users_code:
            pointer_file = f"{name}-{self._key(SOURCE, self.facts, signature)}.pointer"
            if loaded := self._load(partial(_read, pointer_file)):
                return lambda: loaded
        lowered = lower()
        # The text doesn't say which arguments were dropped as unused.
        kept = sorted(lowered._lowering.compile_args["kept_var_idx"])  # type: ignore[attr-defined]
        options = lowered._lowering._compiler_options_kvs  # type: ignore[attr-defined]
        key = self._key(lowered.as_text(), signature, kept, options, *_constants(lowered))
        pointer = Pointer(f"{name}-{key}.executable", lowered.in_tree, lowered.out_tree)
        return partial(self._finish, lowered, pointer, pointer_file)

    def _key(self, *facts: object) -> str:
        layout = self.mesh.axis_names, self.mesh.device_ids.tolist()
        return fingerprint(self.mesh.devices.flat[0], layout, *facts)

    def _load(self, find: Callable[[], Pointer]) -> Compiled | None:
        devices = list(self.mesh.devices.flat)
        try:
            file, in_tree, out_tree = find()
            load = serialize_executable.deserialize_and_load
            return load(_read(file), in_tree, out_tree, devices[0].client, devices)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:  # Whatever is wrong with a file, compiling replaces it.
            logger.warning("Compiling anew, since a stored program can't be loaded: %s", error)
            return None

    def _finish(self, lowered: Lowered, pointer: Pointer, pointer_file: str | None) -> Compiled:
        loaded = self._load(lambda: pointer)
        compiled = loaded or _compile_afresh(lowered)
        try:
            if not loaded:
                _write(pointer.executable, serialize_executable.serialize(compiled)[0])
                _delete_oldest(_folder())
            if pointer_file:
                _write(pointer_file, pointer)
        except (OSError, NotImplementedError) as error:
            logger.info("The next start will compile %s again: %s", pointer.executable, error)
        return compiled


def _signature(arguments: Any) -> tuple[object, ...]:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, *((leaf.shape, leaf.dtype.name) for leaf in leaves)


def _constants(lowered: Lowered) -> list[str]:
    """A digest of each large one. They are stored with the executable, but aren't in the text."""
    constants: list[Any] = lowered._lowering.const_args  # type: ignore[attr-defined]
    arrays = (
        jax.random.key_data(own) if jax.dtypes.issubdtype(own.dtype, jax.dtypes.prng_key) else own
        for own in constants
    )
    return [hashlib.sha256(np.asarray(array).tobytes()).hexdigest() for array in arrays]


def _compile_afresh(lowered: Lowered) -> Compiled:
    """A CPU executable from JAX's own cache serialises without its code, and then fails to run.

    So that cache is asked for a key that only this function uses, and is never written under it.
    """
    with (
        jax_config.compilation_cache_include_metadata_in_key(True),
        jax_config.persistent_cache_min_compile_time_secs(math.inf),
    ):
        return lowered.compile()


def _folder() -> Path:
    """Within JAX's cache, which users may have moved, unless that is in a bucket."""
    chosen = jax.config.jax_compilation_cache_dir
    return (Path(chosen) if chosen and "://" not in chosen else cache_dir() / "xla") / "programs"


def _read(file: str) -> Any:
    path = _folder() / file
    content = pickle.loads(zlib.decompress(path.read_bytes()))  # zlib verifies a checksum.
    with suppress(OSError):  # The cache may be read-only.
        path.touch()
    return content


def _write(file: str, content: object) -> None:
    write_entry(_folder() / file, zlib.compress(pickle.dumps(content), 1))


@cache  # Once in a process is often enough.
def _delete_oldest(folder: Path) -> None:
    entries = []
    for path in folder.glob("*.*"):
        with suppress(FileNotFoundError):  # Another process may be deleting too.
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, key=lambda entry: -entry[0]):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
