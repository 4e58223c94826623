import random

from jaxserve.speculation.ngram import NgramIndex
from tests.engine.helpers import generate, greedy, on_engine, prompt


def by_search(token_ids, shortest, longest):
    for size in range(longest, shortest - 1, -1):
        for end in range(len(token_ids) - 1, size - 1, -1):
            if token_ids[end - size : end] == token_ids[-size:]:
                return end
    return None


def test_it_finds_the_latest_occurrence_of_the_longest_suffix():
    rng = random.Random(0)
    for shortest, longest in [(1, 1), (2, 4), (5, 5)]:
        index, token_ids = NgramIndex(shortest, longest), [0]
        for _ in range(200):
            token_ids += rng.choices(range(4), k=rng.choice([0, 1, 1, 5]))
            assert index.find(token_ids) == by_search(token_ids, shortest, longest)


def test_a_long_prompt_is_read_in_chunks_and_then_only_the_new_tokens():
    class Watched(list):
        def __getitem__(self, part):
            lengths.append(len(found := super().__getitem__(part)))
            return found

    index, token_ids, lengths = NgramIndex(2, 4), Watched(range(10_000)), []
    for _ in range(10):
        index.find(token_ids)
    assert max(lengths) < 2000
    lengths.clear()
    token_ids.append(5)
    index.find(token_ids)
    assert 0 < max(lengths) <= 4


def test_an_index_ends_with_its_request(target):
    setting = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    with target.engine(setting) as llm:
        generate(llm, prompt(70), greedy(max_tokens=4))
        assert not on_engine(llm, lambda engine: engine.speculator.drafter._indexes)
