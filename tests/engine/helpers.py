from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np

from jaxserve import SamplingParams
from jaxserve.compilation.programs import ProgramCache


def prompt(length, seed=0):
    """Random ids of the tiny model, none of them special."""
    return {"prompt_token_ids": np.random.default_rng(seed).integers(3, 512, length).tolist()}


def greedy(**options):
    return SamplingParams(**{"temperature": 0} | options)


def generate(llm, prompts, params, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def completion(llm, one_prompt, params):
    return generate(llm, one_prompt, params)[0].outputs[0]


def token_ids(outputs):
    return [[sample.token_ids for sample in output.outputs] for output in outputs]


def on_engine(llm, function):
    return llm._core.loop.call(function).result()


@contextmanager
def counting_compiles():
    """Yields a list that gains the name of each program lowered or loaded, on any thread."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details.get("fun_name"))

    def noting(cache, name, *rest, prepare=ProgramCache.prepare):
        names.append(name)
        return prepare(cache, name, *rest)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jax.jit(lambda: 0)()
        assert names.pop(), "JAX no longer tells of compiling in this way"
        with mock.patch.object(ProgramCache, "prepare", noting):
            yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
