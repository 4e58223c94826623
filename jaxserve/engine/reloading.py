"""New weights for a running engine, from a checkpoint's folder."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import jax
import numpy as np

from jaxserve.engine.engine import Engine
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.startup import Started, describe_model
from jaxserve.errors import RequestError, StartupError
from jaxserve.utils.checks import brief
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.params import Flat
from jaxserve.weights.tower import has_tower, read_tower

_FIELD = "weights_path"


class Reloader:
    def __init__(self, started: Started, loop: EngineLoop) -> None:
        self._started, self._loop = started, loop
        self._folder: Path | None = None
        # One at a time, so that the host holds one checkpoint, and the last call wins.
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="jaxserve-reload")

    def load_latest(self) -> list[jax.Array]:
        """From the folder that was last loaded, as the devices hold them. It renews the tower."""
        started, files = self._started, self._started.source.files
        weights, model = started.load_weights(self._folder), started.engine.runner.model
        folder = self._folder or (None if files is None else files.folder)
        if folder and model.vision and (tower := self._read_tower(Checkpoint(folder, model.spec))):
            started.engine.sleep_mode.write_tower(tower)
        return weights

    def load(self, path: str) -> Future[int]:
        """Gives the new version. Steps go on while the files are read."""
        return self._reader.submit(self._load, path)

    def _load(self, path: str) -> int:
        runner = self._started.engine.runner
        if runner.executor.relay:
            raise RequestError(_FIELD, "works on one host, and not with --nnodes")
        if runner.model.spec.scheme:
            advice = "serve floats, with --quantization int8, fp8 or int4"
            raise RequestError(_FIELD, f"can't replace a quantised checkpoint: {advice}")
        try:
            if not (path and (folder := Path(path).absolute()).is_dir()):
                raise StartupError(f"{brief(path)} is not a folder on the server's machine")
            self._check_config(folder)
            checkpoint = Checkpoint(folder, runner.model.spec)
            arrays, tower = self._read(checkpoint), self._read_tower(checkpoint)
        except (StartupError, OSError) as error:
            raise RequestError(_FIELD, f"is refused, and the old weights stay: {error}") from error

        def write(engine: Engine) -> int:
            version = engine.sleep_mode.write_weights(arrays)
            if tower:
                engine.sleep_mode.write_tower(tower)
            self._folder = folder
            return version

        return self._loop.call_when_idle(write).result()

    def _check_config(self, folder: Path) -> None:
        """Shapes alone don't show another RoPE, or another window."""
        if not (folder / "config.json").exists():
            return
        config = replace(self._started.inputs.info.config, model=str(folder), revision=None)
        found, served = describe_model(config)[2], self._started.engine.runner.model.spec
        if found.scheme:
            raise StartupError("it is quantised, and only floats can be loaded")
        if type(found) is not type(served):
            raise StartupError(f"its model is {found.model_type}, not {served.model_type}")
        for name in (own.name for own in fields(served)):
            if getattr(found, name) != getattr(served, name):
                raise StartupError(f"its config.json differs from the served model's in {name}")

    def _read_tower(self, checkpoint: Checkpoint) -> list[np.ndarray] | None:
        """A checkpoint of the text half leaves the tower as it is."""
        model = self._started.engine.runner.model
        if not (model.vision and has_tower(checkpoint.files, model.vision)):
            return None
        return read_tower(model.vision, checkpoint.files, model.backend.dense, model.backend.dtype)

    def _read(self, checkpoint: Checkpoint) -> Flat:
        """All of it, so that a damaged tensor is found before any weight is replaced."""
        model = self._started.engine.runner.model
        arrays = {}
        for name, parameter in model.spec.parameters.items():
            array = checkpoint.read(name).astype(parameter.dtype(model.backend.dtype), copy=False)
            if not np.isfinite(array).all():
                raise StartupError(f"{name} holds a NaN or an infinity")
            arrays[name] = array
        return arrays
