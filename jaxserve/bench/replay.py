"""A trace as requests, with its timing and its shared prefixes."""

from collections.abc import Sequence

from jaxserve.bench.synthetic import Synthesizer
from jaxserve.bench.workload import BenchRequest, arrival_times
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.traces.trace import Entry, tokenise


def trace_requests(
    entries: Sequence[Entry], tokenizer: Tokenizer, text_seed: int | None
) -> list[BenchRequest]:
    """A request writes exactly its `output_length`, if the trace gives one."""
    synthesizer = None if all(e.has_text for e in entries) else Synthesizer(tokenizer, 0, text_seed)
    requests = []
    for entry in entries:
        if synthesizer and not entry.has_text:
            lengths = entry.input_length, entry.most_output
            request = synthesizer.from_blocks(entry.hash_ids, entry.block_size, *lengths)
        else:
            entry = entry if entry.token_ids else tokenise(entry, tokenizer)
            # As ids, a rendered chat gets no second BOS.
            prompt = (entry.token_ids if entry.messages else entry.prompt) or ""
            request = BenchRequest(prompt, entry.input_length, entry.most_output)
        is_exact = entry.output_length is not None
        requests.append(request._replace(messages=entry.messages, ignores_eos=is_exact))
    return requests


def trace_arrivals(entries: Sequence[Entry], rate: float | None = None) -> list[float]:
    """With a `rate`, the same pattern is stretched to it."""
    times = [entry.seconds - entries[0].seconds for entry in entries]
    if rate is None:
        return times
    even = arrival_times(len(times), rate, float("inf"), seed=0)
    return [time * (even[-1] - even[0]) / times[-1] for time in times] if times[-1] else even
