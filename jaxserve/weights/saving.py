"""Writes checkpoints: an engine's own, or one converted to the other format."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from jaxserve.errors import StartupError
from jaxserve.models.files import PROCESSOR_FILES, TEMPLATES_FOLDER, ModelFiles, read_json
from jaxserve.models.registry import read_spec
from jaxserve.models.spec import ModelSpec
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.new_folder import new_folder
from jaxserve.weights.orbax_files import ARRAYS, MANIFEST, OrbaxFiles, write_orbax_files
from jaxserve.weights.tensor_files import TensorFiles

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


Spares = dict[str, Callable[[], np.ndarray]]


class Source(NamedTuple):
    """What a saved model takes from the one that was loaded."""

    documents: dict[str, dict[str, Any]]
    """By file name. They are kept here, since a trainer may delete its first checkpoint."""
    files: TensorFiles | None

    def spare_tensors(self, spec: ModelSpec) -> Spares:
        """Those that the decoder doesn't use, such as an MTP head. They outlive their folder."""
        if self.files is None:
            return {}
        return self.files.hold(n for n in self.files if n.startswith(spec.unused_tensors()))

    @staticmethod
    def of(folder: Path, config_json: dict[str, Any], checkpoint: Checkpoint | None) -> "Source":
        documents = {"config.json": _in_floats(config_json)}
        for name in (_GENERATION_CONFIG, *PROCESSOR_FILES):
            if (path := folder / name).exists():
                documents[name] = read_json(path)
        return Source(documents, checkpoint.files if checkpoint else None)


def _in_floats(config_json: dict[str, Any]) -> dict[str, Any]:
    """A model is saved dequantised."""
    kept = {key: value for key, value in config_json.items() if key != "quantization_config"}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = _in_floats(text)
    return kept


def save_model(
    folder: Path, tensors: Mapping[str, np.ndarray], source: Source, spares: Spares
) -> None:
    documents = dict(source.documents)
    config, dtype = documents["config.json"], next(iter(tensors.values())).dtype.name
    documents["config.json"] = config | dict.fromkeys(
        config.keys() & {"dtype", "torch_dtype"}, dtype
    )
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2))
    write_orbax_files(folder, {**tensors, **{name: read() for name, read in spares.items()}})


def convert(model: str, target: str | os.PathLike[str]) -> str:
    """Every tensor keeps its name, type and bits. Returns the name of the new format."""
    with new_folder(target) as draft:
        source = ModelFiles.open(model)
        if (spec := read_spec(source.config_json())).scheme:
            raise StartupError(f"{model} is quantised, and only floats can be converted")
        files = Checkpoint(folder := source.with_weights(), spec).files
        for path in folder.iterdir():
            if path.is_file() and not any(map(path.match, _WEIGHTS)):
                shutil.copyfile(path, draft / path.name)
        if (templates := folder / TEMPLATES_FOLDER).is_dir():
            shutil.copytree(templates, draft / templates.name, copy_function=shutil.copyfile)
        tensors = {name: files.read(name) for name in files}
        if OrbaxFiles.exist_in(folder):
            save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        else:
            write_orbax_files(draft, tensors)
        return "Orbax" if (draft / ARRAYS).exists() else "safetensors"
