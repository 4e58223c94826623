"""What hooks cost: an engine that has them over one that doesn't, in tokens a second."""

import time
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import typer

from benchmarks.cpu.servers import SMALL_MODEL
from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM, Hooks, LogitsProcessor, SamplingParams

LAYER, WIDTH = 15, 576
REQUESTS, PROMPT_TOKENS, REPLY_TOKENS = 8, 32, 32
NO_ECHO = LogitsProcessor(
    "no_echo",
    init=lambda _: jnp.zeros(8, jnp.int32),
    apply=lambda recent, logits: logits.at[recent].add(-5.0),
    update=lambda recent, token_id: jnp.roll(recent, 1).at[0].set(token_id),
)
HOOKS = Hooks(logits_processors=[NO_ECHO], activation_layers=[LAYER], steering_layers=[LAYER])
USES: dict[str, dict[str, Any]] = {
    "No request uses a hook": {},
    "A logits processor": {"extra_args": {"no_echo": {}}},
    "A layer's activations": {"activations": [LAYER], "prompt_activations": [LAYER]},
    "A steering vector": {"steering": {LAYER: np.full(WIDTH, 0.1)}},
}
_random = np.random.default_rng(0)


def tokens_a_second(llm: LLM, **options: Any) -> float:
    prompts = _random.integers(8192, size=(REQUESTS, PROMPT_TOKENS)).tolist()
    params = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True, **options)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return REQUESTS * REPLY_TOKENS / (time.perf_counter() - start)


def main(rounds: int = 7) -> None:
    settings: dict[str, Any] = {"max_model_len": 256, "max_num_seqs": REQUESTS}
    with LLM(SMALL_MODEL, hooks=HOOKS, **settings) as hooked, LLM(SMALL_MODEL, **settings) as plain:
        tokens_a_second(plain)
        for options in USES.values():
            tokens_a_second(hooked, **options)
        print_header("With hooks, tokens/s", "Without")
        for work, options in USES.items():
            ours = partial(tokens_a_second, hooked, **options)
            compare(work, ours, partial(tokens_a_second, plain), rounds)


if __name__ == "__main__":
    typer.run(main)
