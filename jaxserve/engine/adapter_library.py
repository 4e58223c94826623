"""The LoRA adapters that requests may use, in host memory. Safe to use from any thread."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.errors import RequestError, StartupError
from jaxserve.models.adapter import Adapter, AdapterError
from jaxserve.models.checkpoint import Reader
from jaxserve.models.files import locate
from jaxserve.models.peft import ADAPTER_FILES, read_peft_folder
from jaxserve.models.spec import ModelSpec
from jaxserve.requests.lora import LoRARequest
from jaxserve.utils.checks import brief

_FOLDERS_KEPT = 64


class NamedAdapter(NamedTuple):
    adapter: Adapter
    source: str


class AdapterLibrary:
    def __init__(
        self, config: EngineConfig, spec: ModelSpec, dtype: np.dtype, reader: Reader | None = None
    ) -> None:
        self._is_enabled = config.enable_lora
        self.named: dict[str, NamedAdapter] = {}

        def read_base(name: str) -> np.ndarray:
            assert reader
            return reader("embedding" if spec.tied_embeddings else name)

        @lru_cache(max(_FOLDERS_KEPT, config.max_loras))
        def read(folder: Path, stamp: tuple) -> Adapter:
            pairs = read_peft_folder(folder, read_base if reader else None)
            return Adapter.of(pairs, spec, config.max_lora_rank, dtype)

        self._read = read
        self._download = lru_cache(lambda name: locate(name, ADAPTER_FILES))

    def find(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise RequestError("lora_request", f"must be a LoRARequest, not {brief(request)}")
        if request.lora_path is not None:
            return self.read(request.lora_path)
        if named := self.named.get(str(request.lora_name)):
            return named.adapter
        raise RequestError(
            "lora_name", f"{brief(request.lora_name)} is not loaded: give a lora_path"
        )

    def clear(self) -> None:
        self.named.clear()
        self._read.cache_clear()

    def read(self, path: str | os.PathLike[str]) -> Adapter:
        """A folder is read again only if its files have changed."""
        if not self._is_enabled:
            raise RequestError("lora_request", "needs enable_lora")
        if not isinstance(path, str | os.PathLike):
            raise RequestError("lora_path", f"must be a path, not {brief(path)}")
        try:
            folder = self._download(path := os.fspath(path))
            return self._read(folder, _stamp(folder))
        except AdapterError as error:
            raise RequestError("lora_path", f"{path!r} {error}") from error
        except StartupError as error:
            raise RequestError("lora_path", f"holds no adapter: {error}") from error


def _stamp(folder: Path) -> tuple:
    with suppress(OSError):  # Reading will say what is missing.
        files = [(folder / name).stat() for name in ADAPTER_FILES]
        return tuple((file.st_ino, file.st_size, file.st_ctime_ns) for file in files)
    return ()
