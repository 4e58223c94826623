"""What transformers computes in float32, as `scripts/record_reference.py` recorded it."""

import json
from dataclasses import dataclass
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Case:
    prompt: str | None = None
    prompt_token_ids: list[int]
    prompt_logprobs: list[float]
    """Of every prompt token but the first."""
    token_ids: list[int]
    """The greedy continuation, which goes on past any EOS."""
    top_token_ids: list[list[int]]
    top_logprobs: list[list[float]]
    """For each token of the continuation, the likeliest few, best first."""


def _read(name: str) -> dict[str, dict]:
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())["cases"]


def _load(name: str) -> dict[str, Case]:
    return {key: Case(**case) for key, case in _read(name).items()}


SMOLLM_CASES = _load("smollm")
TINY_CASES = _load("tiny")
FAMILY_CASES = _load("families")
ADAPTER_CASES = _load("adapters")
CONFIGS_FROM_TRANSFORMERS_5 = _read("family_configs")
