"""Flags of `vllm serve` that jaxserve has no setting for."""

import logging
from collections.abc import Sequence

from jaxserve.cli.flag_groups import flag_name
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
# vLLM's word for what a setting of jaxserve's spells otherwise.
RESPELT = {("--max-model-len", "auto"): "-1", ("--dtype", "float"): "float32"}
_CUDA_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
REMOVED = {
    "--swap-space": "use --kv-offloading-size, or size the pool with --kv-cache-memory-bytes",
    "--preemption-mode": "a preempted request is recomputed, or restored with --kv-offloading-size",
    "--num-scheduler-steps": "--async-scheduling, which is on, hides the scheduler's time",
    "--guided-decoding-backend": "llguidance serves a request's structured_outputs, with no flag",
    "--logits-processor-pattern": "use a request's logit_bias, bad_words or structured_outputs",
    "--speculative-model": "use --speculative-config",
    "--num-speculative-tokens": "use --speculative-config",
}
_READS_VALUE = {*IDLE_OPTIONS, *ONLY_VALUES, *(flag for flag, _ in RESPELT), "--attention-backend"}


def without_vllm_flags(arguments: Sequence[str]) -> list[str]:
    kept, remaining = [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        flag = flag_name(argument)
        if flag in REMOVED:
            raise StartupError(f"{flag} is gone, as in vLLM V1: {REMOVED[flag]}")
        if flag in NOT_IMPLEMENTED:
            raise StartupError(f"{flag} is not implemented: {NOT_IMPLEMENTED[flag]}")
        _, has_value, value = argument.partition("=")
        if flag in _READS_VALUE and not has_value and remaining:
            value = remaining.pop(0)
            argument += f"={value}"
            while flag.endswith("-sizes") and remaining and remaining[0].isdecimal():
                remaining.pop(0)
        if flag in ONLY_VALUES:
            if value not in ONLY_VALUES[flag]:
                allowed = " or ".join(ONLY_VALUES[flag])
                raise StartupError(f"{flag} {value} is not supported, only {allowed}")
        elif flag == "--attention-backend" and value.upper() in _CUDA_BACKENDS:
            logger.info("%s %s has no effect: jaxserve has kernels of its own", flag, value)
        elif (flag, value) in RESPELT:
            kept.append(f"{flag}={RESPELT[flag, value]}")
        elif reason := _why_idle(flag):
            logger.info("%s has no effect: %s", flag, reason)
        else:
            kept.append(argument)
    return kept


def _why_idle(flag: str) -> str | None:
    if flag in ("-O0", "-O1", "-O2", "-O3"):
        return _XLA
    if (positive := flag.replace("--no-", "--")) in NOT_IMPLEMENTED:
        return "it is always off"
    return IDLE_OPTIONS.get(flag) or IDLE_SWITCHES.get(positive)
