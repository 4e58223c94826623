"""Writes checkpoints: an engine's own, or one converted to the other format."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from jaxserve.errors import InputFileError
from jaxserve.models.checkpoint import Checkpoint
from jaxserve.models.families import read_spec
from jaxserve.models.files import SMALL_FILES, WEIGHT_FILES, locate, read_json
from jaxserve.models.orbax_files import ARRAYS, MANIFEST, OrbaxFiles, write_orbax_files
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_files import TensorFiles

logger = logging.getLogger(__name__)

_GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = (
    "*.safetensors",
    "*.safetensors.index.json",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.gguf",
    MANIFEST,
)


class Source(NamedTuple):
    """What a saved model takes from the one that was loaded."""

    documents: dict[str, dict[str, Any]]
    """By file name. They are kept here, since a trainer may delete its first checkpoint."""
    files: TensorFiles | None

    @staticmethod
    def of(folder: Path, config_json: dict[str, Any], checkpoint: Checkpoint | None) -> "Source":
        documents = {"config.json": config_json}
        if (path := folder / _GENERATION_CONFIG).exists():
            documents[path.name] = read_json(path)
        return Source(documents, checkpoint.files if checkpoint else None)


def save_model(
    folder: Path, tensors: Mapping[str, np.ndarray], spec: ModelSpec, source: Source
) -> None:
    """Tensors that the decoder doesn't use, such as an MTP head, come from the source."""
    documents = dict(source.documents)
    config, dtype = documents["config.json"], next(iter(tensors.values())).dtype.name
    documents["config.json"] = config | dict.fromkeys(
        config.keys() & {"dtype", "torch_dtype"}, dtype
    )
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2))
    write_orbax_files(folder, {**tensors, **_spare_tensors(source.files, spec)})


def _spare_tensors(files: TensorFiles | None, spec: ModelSpec) -> dict[str, np.ndarray]:
    """A trainer may have deleted its first checkpoint, and must still be able to save its work."""
    if files is None:
        return {}
    names = [name for name in files if name.startswith(spec.family.ignored_tensors)]
    if names and not files.folder.exists():
        logger.warning(
            "%s is gone, so the checkpoint lacks its %d unused tensors, such as %s",
            files.folder,
            len(names),
            names[0],
        )
        return {}
    return {name: files.read(name) for name in names}


def convert(model: str, target: str | os.PathLike[str]) -> str:
    """Every tensor keeps its name, type and bits. Returns the name of the new format."""
    with new_folder(target) as draft:
        folder = locate(model, (*SMALL_FILES, *WEIGHT_FILES))
        files = Checkpoint(folder, read_spec(read_json(folder / "config.json"))).files
        for path in folder.iterdir():
            if path.is_file() and not any(map(path.match, _WEIGHTS)):
                shutil.copyfile(path, draft / path.name)
        tensors = {name: files.read(name) for name in files}
        if OrbaxFiles.exist_in(folder):
            save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        else:
            write_orbax_files(draft, tensors)
        return "Orbax" if (draft / ARRAYS).exists() else "safetensors"


@contextmanager
def new_folder(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a hidden folder beside `target`, which takes that name once it is all on disk."""
    path = Path(target).expanduser().resolve()
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputFileError(f"{path} exists already: name a new or empty folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as parent:
            (draft := Path(parent) / path.name).mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                with file.open("rb") as opened:
                    os.fsync(opened)
            draft.replace(path)
    except OSError as error:
        raise InputFileError(f"can't write {path}: {error}") from error
