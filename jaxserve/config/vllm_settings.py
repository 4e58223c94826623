"""vLLM's flags that jaxserve has no setting for. Each is a keyword of `LLM` too."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

_XLA = "XLA compiles every step"
_ALWAYS = "it is always on"
_KERNELS = "jaxserve has its own kernels"
_IMAGES = "images are prepared as the model's files say, and encoded and cached in one way"
_EXPERTS = "every replica holds all the experts, each split by --tensor-parallel-size"
_HF_FILES = "the model's files in Hugging Face's format are read"
_STATES = "recurrent state is float32, and its prefix caching needs no setting"

IDLE_SWITCHES = {
    "--enforce-eager": _XLA,
    "--disable-custom-all-reduce": _XLA,
    "--disable-cascade-attn": _XLA,
    "--trust-remote-code": "no code from a model's folder is run",
    "--enable-auto-tool-choice": _ALWAYS,
    "--enable-prompt-tokens-details": _ALWAYS,
    "--enable-tokenizer-info-endpoint": _ALWAYS,
    "--enable-server-load-tracking": _ALWAYS,
    "--disable-frontend-multiprocessing": "the engine always has a process of its own",
    "--headless": "only --node-rank 0 serves",
    "--disable-log-requests": "only --enable-log-requests logs them",
    "--disable-log-request": "only --enable-log-requests logs them",
    "--disable-uvicorn-access-log": "only --enable-access-log keeps one",
    "--enable-flashinfer-autotune": _KERNELS,
    "--enable-expert-parallel": _EXPERTS,
    "--enable-eplb": _EXPERTS,
    "--skip-mm-profiling": _IMAGES,
    "--disable-chunked-mm-input": _IMAGES,
    "--disable-mm-preprocessor-cache": _IMAGES,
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
    "--max-log-len": "prompts are never logged",
    "--uvicorn-log-level": "--enable-access-log logs each HTTP request",
    "--collect-detailed-traces": "every span has the same attributes",
    "--moe-backend": _KERNELS,
    "--gdn-prefill-backend": _KERNELS,
    "--all2all-backend": _EXPERTS,
    "--mamba-cache-mode": _STATES,
    "--mamba-cache-dtype": _STATES,
    "--mamba-ssm-cache-dtype": _STATES,
    "--safetensors-load-strategy": "tensors are read one at a time",
    "--media-io-kwargs": _IMAGES,
    "--mm-processor-cache-gb": _IMAGES,
    "--mm-processor-cache-type": _IMAGES,
    "--mm-shm-cache-max-object-size-mb": _IMAGES,
    "--mm-encoder-tp-mode": _IMAGES,
    "--mm-encoder-attn-backend": _IMAGES,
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
    "--model-impl": ("auto", "vllm"),
    "--lora-dtype": ("auto",),
    "--tokenizer-mode": ("auto", "hf", "mistral"),
    "--config-format": ("auto", "hf", "mistral"),
    "--response-role": ("assistant",),
    "--chat-template-content-format": ("auto", "string"),
    "--cpu-offload-gb": ("0",),
}
NOT_IMPLEMENTED = {
    "--reasoning-parser-plugin": "drop it and --reasoning-parser, and the format is found",
    "--tool-parser-plugin": "drop it and --tool-call-parser, and the format is found",
    "--tool-server": "have the client run its tools, and send their results",
    "--kv-transfer-config": "--kv-offloading-size keeps evicted KV in host memory",
    "--calculate-kv-scales": "--kv-cache-dtype int8_per_token_head finds its own scales",
    "--enable-log-outputs": "--enable-log-requests logs lengths, and never a reply",
    "--middleware": "put a proxy before the server",
}
REMOVED = {
    "--swap-space": "use --kv-offloading-size, or size the pool with --kv-cache-memory-bytes",
    "--preemption-mode": "a preempted request is recomputed, or restored with --kv-offloading-size",
    "--num-scheduler-steps": "--async-scheduling, which is on, hides the scheduler's time",
    "--guided-decoding-backend": "drop it, since llguidance serves every structured_outputs",
    "--logits-processor-pattern": "use a request's logit_bias, bad_words or structured_outputs",
    "--rope-scaling": "give it as the rope_scaling of --hf-overrides",
    "--speculative-model": "use --speculative-config",
    "--num-speculative-tokens": "use --speculative-config",
}
REFUSED = {
    **{flag: f"is not implemented: {advice}" for flag, advice in NOT_IMPLEMENTED.items()},
    **{flag: f"is gone, as in vLLM V1: {advice}" for flag, advice in REMOVED.items()},
}
# These are a server's own flags, or only keywords.
_IDLE_KEYWORDS = {
    "--enable-sleep-mode": "sleep() always works",
    "--disable-log-stats": "only a server logs them",
    "--enable-extensible-kv-cache": "the pool has one size",
    "--use-tqdm-on-load": "a bar is always shown",
}


def own_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not among vLLM's, each of which is noted, checked or refused."""
    idle, own = IDLE_SWITCHES | IDLE_OPTIONS | _IDLE_KEYWORDS, {}
    for name, value in keywords.items():
        if (flag := "--" + name.replace("_", "-")) in idle:
            note(name, idle[flag])
        elif flag in ONLY_VALUES:
            check_value(name, f"{value:g}" if isinstance(value, float) else str(value), flag)
        elif flag not in REFUSED:
            own[name] = value
        elif value:
            raise StartupError(f"{name} {REFUSED[flag]}")
    return own


def note(name: str, reason: str) -> None:
    logger.info("%s has no effect: %s", name, reason)


def check_value(name: str, value: str, flag: str) -> None:
    if value not in (allowed := ONLY_VALUES[flag]):
        raise StartupError(f"{name} {value} is not supported, only {' or '.join(allowed)}")
    if value == "mistral":
        note(f"{name} mistral", _HF_FILES)
