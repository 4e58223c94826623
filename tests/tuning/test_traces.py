import io
import json
from dataclasses import replace

import pytest

from jaxserve.errors import InputFileError
from jaxserve.server import trace_recorder
from jaxserve.traces.trace import read_trace
from jaxserve.tuning.hit_rate import hit_rate
from tests.server.servers import server_thread

CLEAN = """\
{"timestamp": 0, "input_length": 1200, "output_length": 5, "hash_ids": [0, 1, 2]}
{"timestamp": 1500, "input_length": 600, "output_length": 7, "hash_ids": [0, 3]}
"""
TABLE = 'timestamp,input_length,output_length,hash_ids\n{},1200,5,"[0, 1, 2]"\n{},600,7,"[0, 3]"\n'


def read(tmp_path, text, **options):
    (path := tmp_path / "trace").write_text(text, **options)
    return [replace(entry, place="") for entry in read_trace(path)]


@pytest.mark.parametrize(
    "text",
    [
        TABLE.format(0, 1500),
        TABLE.format(1767225600000, '"1,767,225,601,500.0"'),
        TABLE.format("2026-01-31T23:59:59Z", "2026-02-01T01:00:00.5+01:00"),
        TABLE.format("1/31/2026 11:59:59 PM", "2/1/2026 12:00:00.5 AM"),
        TABLE.format("31/01/2026 23:59:59", "01/02/2026 00:00:00.5"),
        TABLE.format("01/02/2026 10:00:00", "01/02/2026 10:00:01.5"),
        "My trace;;;\n\nTimestamp (ms);Input Length;OUTPUT_LENGTH;hashIds;Note\n;;;\n"
        "1500,0;600;7;0 3;late\n0;1 200;5,0;0,1,2\n",
        "sep=\t\ntimestamp_s\tinput_length\toutput_length\thash_ids\n2\t1200\t5\t[0,1,2]\n"
        "timestamp_s\tinput_length\toutput_length\thash_ids\n3.5\t600\t7\t[0,3]\n",
        CLEAN.replace("input_length", "Input_Length").replace("600", '"600"') + "\n\n",
        json.dumps(list(map(json.loads, CLEAN.splitlines())), indent=2),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, text, encoding):
    first, second = clean = read(tmp_path, CLEAN)
    assert (second.seconds, second.hash_ids, first.length, first.block_size) == (
        1.5,
        (0, 3),
        1205,
        512,
    )
    assert read(tmp_path, text, encoding=encoding, newline="\r\n") == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.format("01/02/2026 10:00", "02/02/2026 10:00"), "line 3.*day or the month"),
        (TABLE.format("2026-01-31 10:00Z", "2026-01-31 10:01"), "line 3.*time zone"),
        (TABLE.format("2026-01-31", 1500), "line 3.*throughout"),
        (TABLE.format("00:01.2", "00:02.7"), "line 2.*dates such as"),
        (TABLE.format(0, ""), "line 3 has no timestamp"),
        (TABLE.format("1.76723E+12", "1.76723E+12"), "line 2.*lost digits"),
        (TABLE.format(1767225600, 1767225601.5), "line 2.*seconds since 1970"),
        (TABLE.format(0, 1) + "Total,1800,12\n", "line 4.*'Total'"),
        (TABLE.format(0, 1).replace('"', ""), "line 2 has more cells"),
        (TABLE.format(0, 1).replace("600", "6.5"), "line 3: input_length"),
        (TABLE.format(0, 1).replace("timestamp", "time"), "line 1 has 'time'"),
        (TABLE.format(0, 1).replace("timestamp", "arrival_time"), "line 1 has 'arrival_time'"),
        (CLEAN.replace("timestamp", "created_at"), "line 1 has 'created_at'"),
        ('{"prompt": "a", "max_tokens": 9}', "line 1 has 'max_tokens'"),
        (TABLE.format(1767225600000000, 1767225601500000), "line 3.*microseconds"),
        (TABLE.format(20260131235959, 20260201000001), "line 2.*looks like a date"),
        (TABLE.format("23:59:59", "00:00:01"), "line 3.*past midnight"),
        (TABLE.format("00:00:01", "23:59:59"), "line 3.*past midnight"),
        *(
            (f"prompt,{name}\na,9\n", f"line 1 has '{name}'")
            for name in ("submittedAt", "request_start", "Request Date", "out_len", "usage")
        ),
        ("timestamp,request_tokens,response_tokens\n0,9,9\n", "timestamp_s or timestamp_ms"),
        ("input_length;output_length\n1.200;5\n", "line 2.*decimals or thousands"),
        ("input_length\n12\n", "line 2 needs input_length and output_length"),
        ('prompt\n"never closed\n', "line 2 is not valid CSV"),
        ("a,b\n1,2\n", "names input_length"),
        (CLEAN.replace("600", "100"), "line 2 has 2 hash_ids for 100 tokens"),
        (CLEAN.replace("7", "NaN"), "line 2: output_length"),
        ("prompt\n", "holds no request"),
    ],
)
def test_what_is_wrong_or_ambiguous_names_its_line(tmp_path, text, cause):
    with pytest.raises(InputFileError, match=cause):
        read(tmp_path, text)


def test_text_in_a_table_is_kept_as_it_is(tmp_path):
    messages = json.dumps([{"role": "user", "content": "Hi"}]).replace('"', '""')
    first, second = read(tmp_path, f'Prompt;Messages\n" a;\n""b""";\n;"{messages}"\n')
    assert (first.prompt, second.messages[0]["content"]) == (' a;\n"b"', "Hi")


def test_a_recorded_trace_has_no_text_and_replays_with_its_prefixes(
    jaxserve, tiny_folder, tmp_path
):
    trace, result, opening = tmp_path / "trace.jsonl", tmp_path / "result.json", [300] * 64
    prompts = [[*opening, *[7] * 20], [*opening, *[8] * 30], [9] * 40, [*opening, 7]]
    sizes = {"max_num_batched_tokens": 8, "max_num_seqs": 2}
    for _ in range(2):
        with server_thread(tiny_folder, {"trace_file": trace}, **sizes) as (_, api, _):
            for prompt, salt in zip(prompts, (None, None, None, "apart"), strict=True):
                api.complete(prompt, max_tokens=3, ignore_eos=True, cache_salt=salt)
    entries = read_trace(trace)
    assert [(e.input_length, e.output_length) for e in entries] == [
        (len(p), 3) for p in prompts
    ] * 2
    assert set(json.loads(trace.read_text().splitlines()[0])) == {
        *("timestamp", "input_length", "output_length", "block_size", "hash_ids")
    }
    assert not set(entries[0].hash_ids) & set(entries[4].hash_ids)  # Each run has its own salt.
    assert hit_rate(entries, 16) == 64 / 283

    with server_thread(tiny_folder, **sizes) as (_, api, _):
        flags = [
            "--base-url",
            api.url,
            "--trace",
            trace,
            "--max-concurrency",
            1,
            "--num-prompts",
            4,
        ]
        assert jaxserve("bench", "serve", *flags, "--result-filename", result)[0] == 0
    replayed = json.loads(result.read_text())
    assert (replayed["total_input_tokens"], replayed["total_output_tokens"]) == (283, 12)
    assert replayed["prefix_cache_hit_rate"] == pytest.approx(100 * 64 / 283)
    assert replayed["duration"] >= entries[3].seconds


def test_recording_overwrites_no_other_file(jaxserve, tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    status, _, errors = jaxserve("serve", "./no/model", "--port", 0, "--record-trace", path)
    assert (status, path.read_text()) == (1, "mine") and "other than a trace" in errors


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("46035.416667,9,1,1\n46035.416725,9,1,2", "line 2: timestamp .* a spreadsheet's days"),
        ("0,9,1,1\n5,9,1,NULL", "line 3: hash_ids must be"),
        ('0,9,1,"[1, NaN]"', "line 2: hash_ids must be"),
    ],
)
def test_what_an_export_leaves_of_dates_and_gaps_is_not_taken_for_data(tmp_path, rows, cause):
    (path := tmp_path / "t.csv").write_text(
        f"timestamp,input_length,output_length,hash_ids\n{rows}"
    )
    with pytest.raises(InputFileError, match=cause):
        read_trace(path)


def test_ids_may_be_written_with_a_point(tmp_path):
    lengths = {"input_length": 600, "output_length": 1}
    records = [{"timestamp": 46035.5, "hash_ids": [0.0, 1.0]}, {"timestamp": 48035.5}]
    (path := tmp_path / "t").write_text("\n".join(json.dumps(lengths | r) for r in records))
    assert [(e.seconds, e.hash_ids) for e in read_trace(path)] == [(0, (0, 1)), (2, ())]


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,1200,5\n2023-11-16 18:15:48.1805900,600,7\n",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,A,1200,5,1205,API log\n6,A,0.0,0,0,API log\n6.5,B,600,7,607,Conversation log\n",
    ],
    ids=["Azure", "BurstGPT"],
)
def test_public_traces_are_read_as_they_are_published(tmp_path, text):
    found = [(e.seconds, e.input_length, e.output_length) for e in read(tmp_path, text)]
    assert found == [(0, 1200, 5), (1.5, 600, 7)]


def test_output_tokens_beside_a_prompt_is_its_length(tmp_path):
    assert read(tmp_path, '{"prompt": "a", "output_tokens": 9}')[0].output_length == 9


RECORD = (
    '{"timestamp": 5, "input_length": 20, "output_length": 3, '
    '"block_size": 16, "hash_ids": [7, 8]}\n'
)


def test_a_line_that_was_cut_short_costs_only_its_own_request(tmp_path):
    for cut in (RECORD[:length] for length in range(1, len(RECORD) - 1)):
        for text in (2 * RECORD + cut, RECORD + cut + RECORD, f"{cut}\n{RECORD}{RECORD}\0\0"):
            assert read(tmp_path, text) == read(tmp_path, 2 * RECORD), text


def test_a_full_disk_leaves_no_half_line(tmp_path):
    class Full(io.FileIO):
        def write(self, line):
            return super().write(line[:9])

    (path := tmp_path / "trace").write_text(RECORD)
    with Full(path, "a+") as file, pytest.raises(OSError, match="No space"):
        trace_recorder._append(file, RECORD.encode())
    assert path.read_text() == RECORD


def test_other_columns_change_nothing(tmp_path):
    others = "input_tokens,completion_tokens,sentiment,sentence_id,response_time_ms"
    plain = read(tmp_path, "input_length,output_length\n9,8\n")
    assert read(tmp_path, f"input_length,output_length,{others}\n9,8,1,2,3,4,5\n") == plain
