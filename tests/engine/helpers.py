import numpy as np

from jaxserve import SamplingParams


def prompt(length, seed=0):
    """Random ids of the tiny model, none of them special."""
    return {"prompt_token_ids": np.random.default_rng(seed).integers(3, 512, length).tolist()}


def greedy(**options):
    return SamplingParams(**{"temperature": 0} | options)


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def completion(llm, one_prompt, params):
    return generate(llm, one_prompt, params)[0].outputs[0]


def token_ids(outputs):
    return [[sample.token_ids for sample in output.outputs] for output in outputs]


def on_engine(llm, function):
    return llm._loop.call(function).result()
