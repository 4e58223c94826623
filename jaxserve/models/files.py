"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import glob
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from jaxserve.errors import StartupError
from jaxserve.utils.checks import require_local

TEMPLATES_FOLDER = "additional_chat_templates"
_QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "modules.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.*",
    f"{TEMPLATES_FOLDER}/*",
    *_QUANTIZATION_FILES,
    *PROCESSOR_FILES,
)
_SINGLE, _INDEX, _MANIFEST = "model.safetensors", "model.safetensors.index.json", "jaxserve.json"
_A_PATH = re.compile(r"[./~]|.*\.safetensors$")


@dataclass(frozen=True)
class ModelFiles:
    """A folder, or one commit of a model on the Hub, whose weights are fetched on demand."""

    name: str
    folder: Path
    commit: str | None
    """None for a folder."""
    download_dir: str | None = None

    @staticmethod
    def open(
        name: str, revision: str | None = None, download_dir: str | None = None
    ) -> "ModelFiles":
        folder = locate(name, SMALL_FILES, revision, download_dir)
        is_local = Path(name).expanduser().is_dir()
        return ModelFiles(name, folder, None if is_local else folder.name, download_dir)

    def config_json(self) -> dict[str, Any]:
        """With the `quantization_config` that some tools keep in a file of its own."""
        config = read_json(self.folder / "config.json")
        for name, method in _QUANTIZATION_FILES.items():
            if not config.get("quantization_config") and (path := self.folder / name).exists():
                config["quantization_config"] = {"quant_method": method} | read_json(path)
        return config

    def with_weights(self) -> Path:
        """The folder, once it has the files that `weight_files` will name."""
        if self.commit:
            self.fetch(_SINGLE, _INDEX, _MANIFEST, "orbax/*")
            if not (self.folder / _MANIFEST).exists():
                listed = [glob.escape(name) for name in _listed_weights(self.folder)]
                self.fetch(*listed or ["*.safetensors"])
        return self.folder

    def fetch(self, *patterns: str) -> None:
        if self.commit:
            locate(self.name, patterns, self.commit, self.download_dir)


def locate(
    name: str,
    patterns: tuple[str, ...],
    revision: str | None = None,
    download_dir: str | None = None,
) -> Path:
    """The folder that `name` is, or else one that holds those of its Hub files that match."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision not in (None, "main"):
            raise StartupError(f"{name!r} is a folder, and has no revision {revision!r}")
        return path
    if name.endswith(".gguf"):
        raise StartupError(f"{name!r} is a GGUF file, which is not implemented: use safetensors")
    if path.is_file():
        raise StartupError(f"{name!r} is a file: name the folder that holds it")
    if _A_PATH.match(name):
        raise StartupError(f"{name!r} is neither a folder nor a Hub model name: it does not exist")
    what = repr(name) if revision is None else f"{name!r} at revision {revision!r}"
    options: dict[str, Any] = {"revision": revision, "allow_patterns": [*patterns]}
    if download_dir:
        require_local(download_dir)
        options["cache_dir"] = Path(download_dir).expanduser()
    try:
        return Path(huggingface_hub.snapshot_download(name, **options))
    except HFValidationError as error:
        raise StartupError(f"{name!r} is neither a folder nor a Hub model name") from error
    except HfHubHTTPError as error:
        raise StartupError(
            f"{what} is not a folder, and the Hub answered {error.response.status_code} for it: "
            "check the spelling, or run `hf auth login` if the model is gated"
        ) from error
    except LocalEntryNotFoundError as error:
        raise StartupError(
            f"{what} is not a folder, and the Hub did not supply it: check the spelling and the "
            "connection. If it was downloaded before, HF_HUB_OFFLINE=1 uses that copy"
        ) from error
    except OSError as error:
        raise StartupError(f"can't download {what}: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """Where a folder holds several sets of weights, this is the one that transformers loads."""
    if names := _listed_weights(folder):
        return [folder / name for name in names]
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))


def _listed_weights(folder: Path) -> list[str]:
    if (folder / _SINGLE).exists():
        return [_SINGLE]
    if not (index := folder / _INDEX).exists():
        return []
    names = read_json(index).get("weight_map")
    if not (isinstance(names, dict) and all(isinstance(n, str) for n in names.values())):
        raise StartupError(f"{index} needs a weight_map from tensor names to file names")
    return sorted(set(names.values()))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
