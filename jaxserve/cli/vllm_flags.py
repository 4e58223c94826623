"""Flags of `vllm serve` that jaxserve has no setting for."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

_XLA = "XLA compiles every step"
_ALWAYS = "it is always on"
_NOT_LOGGED = "requests are never logged"

IDLE_SWITCHES = {
    "--enforce-eager": _XLA,
    "--disable-custom-all-reduce": _XLA,
    "--disable-cascade-attn": _XLA,
    "--trust-remote-code": "no code from a model's folder is run",
    "--enable-auto-tool-choice": "--tool-call-parser is enough",
    "--enable-prompt-tokens-details": _ALWAYS,
    "--enable-tokenizer-info-endpoint": _ALWAYS,
    "--enable-server-load-tracking": _ALWAYS,
    "--disable-frontend-multiprocessing": "the engine always has a process of its own",
    "--headless": "only --node-rank 0 serves",
    "--enable-log-requests": _NOT_LOGGED,
    "--disable-log-requests": _NOT_LOGGED,
    "--disable-uvicorn-access-log": _NOT_LOGGED,
}
IDLE_OPTIONS = {
    "--compilation-config": _XLA,
    "-cc": _XLA,
    "-O": _XLA,
    "--optimization-level": _XLA,
    "--cudagraph-capture-sizes": _XLA,
    "--max-cudagraph-capture-size": _XLA,
    "--max-seq-len-to-capture": _XLA,
    "--distributed-executor-backend": "one process drives all of a host's devices",
    "--max-log-len": _NOT_LOGGED,
    "--uvicorn-log-level": _NOT_LOGGED,
    "--prefix-caching-hash-algo": "blocks are named by SHA-256",
    "--stream-interval": "tokens are sent as they come",
    "--max-cpu-loras": "every adapter that is served stays in host memory",
}
# Any value but these would change what is served.
ONLY_VALUES = {
    "--pipeline-parallel-size": ("1",),
    "-pp": ("1",),
    "--data-parallel-backend": ("ray",),
    "--kv-offloading-backend": ("native",),
    "--lora-dtype": ("auto",),
    "--tokenizer-mode": ("auto", "hf"),
    "--runner": ("auto", "generate"),
    "--response-role": ("assistant",),
    "--chat-template-content-format": ("auto", "string"),
    "--cpu-offload-gb": ("0",),
}
NOT_IMPLEMENTED = {
    "--enable-sleep-mode": "stop the server to free its memory",
    "--structured-outputs-config": "a request's structured_outputs takes the whitespace options",
    "--download-dir": "set HF_HUB_CACHE",
    "--root-path": "have the proxy strip the prefix",
}
REMOVED = {
    "--swap-space": "use --kv-offloading-size, or size the pool with --kv-cache-memory-bytes",
    "--preemption-mode": "a preempted request is recomputed, or restored with --kv-offloading-size",
    "--num-scheduler-steps": "--async-scheduling, which is on, hides the scheduler's time",
    "--guided-decoding-backend": "llguidance serves a request's structured_outputs, with no flag",
    "--logits-processor-pattern": "use a request's logit_bias, bad_words or structured_outputs",
    "--speculative-model": "use --speculative-config",
    "--num-speculative-tokens": "use --speculative-config",
}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """They are left out of the help. Each is noted, checked or refused as it is read."""

    def add(flag: str, nargs: int | str, act: Callable[[str, list[str]], None]) -> None:
        class Act(argparse.Action):
            def __call__(self, parser: Any, namespace: Any, values: Any, name: Any = None) -> None:
                act(flag, values)

        parser.add_argument(flag, nargs=nargs, action=Act, help=argparse.SUPPRESS)

    for flag, reason in IDLE_SWITCHES.items():
        add(flag, 0, partial(_note, reason))
        add(f"--no-{flag[2:]}", 0, partial(_note, reason))
    for flag, reason in IDLE_OPTIONS.items():
        add(flag, "+" if flag.endswith("-sizes") else 1, partial(_note, reason))
    for flag, allowed in ONLY_VALUES.items():
        add(flag, 1, partial(_check, allowed))
    for flag, advice in NOT_IMPLEMENTED.items():
        add(flag, "*", partial(_refuse, f"is not implemented: {advice}"))
        add(f"--no-{flag[2:]}", 0, partial(_note, "it is always off"))
    for flag, advice in REMOVED.items():
        add(flag, "*", partial(_refuse, f"is gone, as in vLLM V1: {advice}"))


def _note(reason: str, flag: str, values: list[str]) -> None:
    logger.info("%s has no effect: %s", flag, reason)


def _check(allowed: tuple[str, ...], flag: str, values: list[str]) -> None:
    if values[0] not in allowed:
        raise StartupError(f"{flag} {values[0]} is not supported, only {' or '.join(allowed)}")


def _refuse(why: str, flag: str, values: list[str]) -> None:
    raise StartupError(f"{flag} {why}")
