import dataclasses
import math
import pickle

import numpy as np
import pytest

from jaxserve.errors import RequestError
from jaxserve.requests.sampling_params import MAX_SAMPLES, SamplingParams

NOT_NUMBERS = [math.nan, math.inf, -math.inf, "1", None, True]
BAD_VALUES = {
    "n": [0, MAX_SAMPLES + 1, 2.0, None],
    "temperature": [-0.1, *NOT_NUMBERS],
    "top_p": [0, 1.1, *NOT_NUMBERS],
    "top_k": [-2, 0.5, True],
    "min_p": [-0.1, 1.1, *NOT_NUMBERS],
    "seed": [2**64, -(2**63) - 1, 1.5],
    "presence_penalty": [2.1, -2.1, *NOT_NUMBERS],
    "frequency_penalty": [2.1, -2.1, *NOT_NUMBERS],
    "repetition_penalty": [0, *NOT_NUMBERS],
    "logit_bias": [{"5": 1}, {5: math.nan}, {5: "1"}, [5]],
    "allowed_token_ids": [[], 5, [1.5], "5"],
    "bad_words": [5, [""], [5]],
    "structured_outputs": [{"regex": "a"}, "a"],
    "max_tokens": [0, -1, 1.5],
    "min_tokens": [-1, 17, None],
    "stop": ["", ["a", ""], [5], 5, b"a"],
    "stop_token_ids": [5, ["5"], [True]],
    "ignore_eos": ["false", None],
    "include_stop_str_in_output": ["false"],
    "skip_special_tokens": ["false"],
    "spaces_between_special_tokens": ["false"],
    "logprobs": [-2, True],
    "prompt_logprobs": [-2, 1.0],
    "output_kind": ["DELTA", 1],
    "hidden_states": ["false", None],
    "detokenize": ["false", None],
    "activations": [5, [1.5], "1"],
    "prompt_activations": [True, ["1"]],
    "steering": [[1.0], {1: 2.0}, {"1": [2.0]}, {1: [math.nan]}, {1: [1e60]}, {1: [[1.0]]}],
    "extra_args": ["name", ["name"]],
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
def test_a_bad_value_is_named(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(ValueError, match=f"^{name} must be") as refusal:
            SamplingParams(**{name: value})
        assert refusal.value.field == name


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "seed": -(2**63)},
        {"temperature": 5e-324, "top_p": 1e-12, "min_p": 1, "seed": 2**64 - 1},
        {"presence_penalty": -2, "frequency_penalty": 2, "n": MAX_SAMPLES},
        {"max_tokens": None, "min_tokens": 1000},
        {"max_tokens": 0, "prompt_logprobs": 0},
    ],
)
def test_the_ends_of_each_range_are_taken(options):
    params = SamplingParams(**options)
    assert {name: getattr(params, name) for name in options} == options


def test_numpy_values_are_taken():
    params = SamplingParams(
        seed=np.uint64(2**64 - 1),
        temperature=np.float32(0.5),
        stop_token_ids=np.arange(2),
    )
    assert (params.seed + 1, params.temperature) == (2**64, 0.5)
    assert params.stop_token_ids == [0, 1]


def test_one_stop_string_is_not_split_into_letters():
    assert SamplingParams(stop="end").stop == ["end"]


def test_a_bias_is_clamped():
    assert SamplingParams(logit_bias={1: 1e9, 2: -101, 3: 5}).logit_bias == {1: 100, 2: -100, 3: 5}


def test_later_edits_to_the_callers_lists_change_nothing():
    stop, ids, bias = ["a"], [1], {1: 1.0}
    params = SamplingParams(stop=stop, stop_token_ids=ids, allowed_token_ids=ids, logit_bias=bias)
    for collection in (stop, ids, bias):
        collection.clear()
    assert (params.stop, params.logit_bias) == (["a"], {1: 1.0})
    assert params.stop_token_ids == params.allowed_token_ids == [1]


def test_an_error_stays_short_and_survives_pickling():
    with pytest.raises(RequestError) as refusal:
        SamplingParams(stop=[""] * 10_000)
    assert len(str(refusal.value)) < 200
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
