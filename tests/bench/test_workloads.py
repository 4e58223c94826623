import json

import numpy as np
import pytest

from jaxserve.bench.dataset_files import read_custom, read_sharegpt
from jaxserve.bench.synthetic import Synthesizer
from jaxserve.bench.workload import BenchRequest, arrival_times
from jaxserve.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_made_up_prompts_have_exact_lengths(tokenizer, smollm_folder, adds_bos):
    tokenizer = tokenizer if adds_bos else Tokenizer(smollm_folder)
    requests = Synthesizer(tokenizer, 0, 0).random(50, 100, 20, range_ratio=0.5, prefix_len=7)
    encoded = [tokenizer.encode(request.prompt) for request in requests]
    assert list(map(len, encoded)) == [request.prompt_len for request in requests]
    assert 57 <= min(map(len, encoded)) < 70 and 145 < max(map(len, encoded)) <= 157
    assert len({tuple(ids[:7]) for ids in encoded}) == 1


def test_prefix_repetition_shares_prefixes_only(tokenizer):
    requests = Synthesizer(tokenizer, 0, 0).prefix_repetition(11, 3, 32, 16, 4)
    encoded = [tuple(tokenizer.encode(request.prompt)) for request in requests]
    assert {len(ids) for ids in encoded} == {48}
    assert (len({ids[:32] for ids in encoded}), len(set(encoded))) == (3, 11)


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_arrivals_have_the_rate_and_burstiness_asked_for(burstiness):
    times = arrival_times(5000, 4, burstiness, seed=0)
    gaps = np.diff(times)
    assert times[-1] == pytest.approx(1250)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.1)


def test_sharegpt_keeps_first_turns_within_bounds(tokenizer, tmp_path):
    pairs = [
        ("zzzzz", "zzzzzzz"),
        ("z", "zzzzz"),
        ("z" * 1030, "zzzzz"),
        ("zzzzz", "z" * 2046),
        ("zzzzz",),
    ]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": [{"value": v} for v in p]} for p in pairs]))
    assert read_sharegpt(path, tokenizer, 2, None, 0) == [
        BenchRequest("zzzzz", 6, 8, lap) for lap in (0, 1)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n\r\n", "\r"])
def test_a_custom_file_reads_alike_however_it_was_saved(tokenizer, tmp_path, encoding, newline):
    lines = ['{"prompt": "é\u2028b", "output_tokens": 3}', '{"prompt": "c", "output_tokens": 4}']
    (path := tmp_path / "custom.jsonl").write_bytes(newline.join(lines).encode(encoding))
    requests = sorted(read_custom(path, tokenizer, 2, -1, 0, as_chat=False))
    assert [(r.prompt, r.output_len) for r in requests] == [("c", 4), ("é\u2028b", 3)]


@pytest.mark.parametrize("line", ['{"text": "a"}', '{"prompt": "a"', '"a"'])
def test_a_bad_line_is_named(tokenizer, tmp_path, line):
    (path := tmp_path / "custom.jsonl").write_text('{"prompt": "a"}\n\n' + line)
    with pytest.raises(ValueError, match="line 3"):
        read_custom(path, tokenizer, 1, 8, 0, as_chat=False)
