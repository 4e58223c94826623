"""Starts a pooling model, and answers its clients."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from jaxserve.config import EngineConfig
from jaxserve.engine import messages
from jaxserve.engine.core import EngineCore, at_once
from jaxserve.engine.engine import Engine
from jaxserve.engine.forks import refuse_after_fork
from jaxserve.engine.inputs import InputProcessor
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.messages import EngineInfo, EngineRequest, FromCore
from jaxserve.engine.pooling.engine import PoolingEngine
from jaxserve.engine.startup import load_tokenizer
from jaxserve.pooling.description import PoolingModel
from jaxserve.pooling.runner import PoolingRunner
from jaxserve.requests.pooling import abilities, wrong_task

logger = logging.getLogger(__name__)


class PoolingCore(EngineCore):
    """A core with no adapters, no cache and no sleep, whose weights never change."""

    def __init__(self, config: EngineConfig, model: PoolingModel) -> None:
        refuse_after_fork()
        tokenizer = load_tokenizer(config, model.files)
        self.runner = runner = PoolingRunner(config, model, tokenizer)
        info = EngineInfo(
            config=config,
            limits=runner.limits,
            vocab_size=model.spec.vocab_size,
            eos_token_ids=frozenset(),
            sampling_defaults={},
            tokenizer_folder=tokenizer.folder if tokenizer else None,
            pooling=model.offer,
        )
        self.inputs = InputProcessor(info, tokenizer)
        engine = PoolingEngine(runner, config.scheduling_policy == "priority")
        self.loop = EngineLoop(cast(Engine, engine), runner.limits)
        self._profile = None
        self._chores = ThreadPoolExecutor(1, thread_name_prefix="jaxserve-chore")
        way, window = " and ".join(model.modes), f"{model.max_model_len:,}"
        logger.info(
            "Pooling: %s, of up to %s tokens. It can %s", way, window, abilities(model.offer)
        )

    def close(self, timeout: float | None = None) -> None:
        self.loop.close(timeout)

    def add(self, requests: list[EngineRequest], deliver: Callable[[FromCore], None]) -> Future:
        return at_once(self.loop.submit, requests, [None] * len(requests), deliver)

    def answer(self, call: messages.Call) -> Future:
        match call:
            case messages.GetStatus():
                return at_once(messages.Status, 0, None)
            case messages.GetMetrics():
                return at_once(self.loop.read_metrics)
            case messages.CompileAll():
                return self._chores.submit(self.runner.executor.compile_all)
            case messages.StartProfile():
                return self._chores.submit(self._start_profile, call.folder)
            case messages.StopProfile():
                return self._chores.submit(self._stop_profile)
            case messages.ListAdapters():
                return at_once(dict)
            case messages.HoldAdapter() | messages.ReleaseAdapter() | messages.IsAsleep():
                return at_once(bool)
        return at_once(self._refuse)

    def _refuse(self) -> Any:
        wanted = "sleep, cache prefixes, take adapters or share its weights"
        raise wrong_task(self.inputs.info.pooling, wanted)
