"""The LoRA adapters that requests may use: read from folders, or made of a trainer's arrays."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import EngineConfig
from jaxserve.engine.messages import HeldAdapter
from jaxserve.errors import RequestError, StartupError
from jaxserve.models.files import locate
from jaxserve.models.spec import ModelSpec
from jaxserve.requests.lora import LoRARequest
from jaxserve.runner import Runner
from jaxserve.runner.adapters import stack_pairs
from jaxserve.utils.checks import brief, is_number
from jaxserve.weights.checkpoint import Reader
from jaxserve.weights.lora import Adapter, AdapterError, Pairs
from jaxserve.weights.params import check_adapter
from jaxserve.weights.peft import ADAPTER_FILES, read_peft_folder

_FOLDERS_KEPT = 64


class NamedAdapter(NamedTuple):
    adapter: Adapter
    source: str


class AdapterLibrary:
    """Keeps adapters in host memory, by name or by folder. Any thread may use it."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, dtype: np.dtype, reader: Reader | None = None
    ) -> None:
        self._is_enabled = config.enable_lora
        self.named: dict[str, NamedAdapter] = {}
        self.held: dict[int, Adapter] = {}

        def read_base(name: str) -> np.ndarray:
            assert reader
            return reader("embedding" if spec.tied_embeddings else name)

        @lru_cache(max(_FOLDERS_KEPT, config.max_loras))
        def read(folder: Path, stamp: tuple) -> Adapter:
            pairs = read_peft_folder(folder, spec, read_base if reader else None)
            return Adapter.of(pairs, spec, config.max_lora_rank, dtype)

        self._read = read
        self._download = lru_cache(
            lambda name: locate(name, ADAPTER_FILES, download_dir=config.download_dir)
        )

    def find(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        if request.lora_path is not None:
            return self.read(request.lora_path)
        if isinstance(request, HeldAdapter) and (held := self.held.get(request.hold)):
            return held
        if named := self.named.get(str(request.lora_name)):
            return named.adapter
        raise RequestError(
            "lora_name", f"{brief(request.lora_name)} is not loaded: give a lora_path"
        )

    def load(self, name: str, path: str, replaces: bool = False) -> None:
        if name in self.named and not replaces:
            raise RequestError("lora_name", f"{brief(name)} is loaded already: set load_inplace")
        self.put(name, self.read(path), path)

    def put(self, name: str, adapter: Adapter, source: str) -> None:
        self.named[name] = NamedAdapter(adapter, source)

    def unload(self, name: str) -> bool:
        return self.named.pop(name, None) is not None

    def hold(self, name: str, key: int) -> bool:
        if named := self.named.get(name):
            self.held[key] = named.adapter
        return named is not None

    def release(self, key: int) -> None:
        self.held.pop(key, None)

    def sources(self) -> dict[str, str]:
        return {name: named.source for name, named in self.named.copy().items()}

    def clear(self) -> None:
        self.named.clear()
        self.held.clear()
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


class AdapterMaker:
    """Makes adapters from a trainer's arrays, which stay on the device."""

    def __init__(self, runner: Runner) -> None:
        self._model, self._sharding = runner.model, runner.executor.sharding
        self._stack = jax.jit(self._scale_and_stack, out_shardings=self._sharding)

    def make(self, params: Any, scale: float) -> Adapter:
        """Hashing its contents would take them to the host, so it gets a digest of its own."""
        if not self._model.limits.adapter_slots:
            raise RequestError("update_adapter", "needs enable_lora")
        if not is_number(scale):
            raise RequestError("scale", f"must be a number, not {brief(scale)}")
        pairs = check_adapter("params", params, self._model.spec, self._model.limits.adapter_rank)
        stacks, is_finite = self._stack(jax.device_put(pairs, self._sharding), float(scale))
        if not is_finite:
            raise RequestError("params", "has values that are not finite, once scaled")
        return Adapter({}, os.urandom(32), stacks)

    def _scale_and_stack(self, pairs: Pairs, scale: Any) -> tuple[Any, Array]:
        scaled = {key: (a, b.astype("float32") * scale) for key, (a, b) in pairs.items()}
        stacks = stack_pairs(self._model, scaled, jnp)
        return stacks, jnp.stack([jnp.isfinite(s).all() for s in jax.tree.leaves(stacks)]).all()
