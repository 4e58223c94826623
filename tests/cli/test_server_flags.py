import logging

import pytest

from jaxserve.cli.spelling import standard_spelling

YAML = """\
# A comment
port: 9000
api-key: 0123
served_model_name: [1.10, no]
enable-prefix-caching: false
disable-log-stats: true
enforce-eager: true
trust-remote-code: false
enable-lora: false
tokenizer:
max-model-len: 1_000
chat-template: |
  {{ "é" }}
speculative-config: {method: ngram, num_speculative_tokens: 3}
"""


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_flags_as_they_were_written(served, tmp_path, encoding, ending):
    (path := tmp_path / "flags.yaml").write_text(YAML, encoding, newline=ending)
    engine, options = served(f"--config {path}")
    assert (options.port, options.api_keys, options.model_names) == (
        9000,
        ("0123",),
        ("1.10", "no"),
    )
    assert (options.logs_stats, options.chat_template) == (False, '{{ "é" }}\n')
    assert (engine.enable_prefix_caching, engine.max_model_len, engine.tokenizer) == (
        False,
        1000,
        None,
    )
    assert engine.speculative_config.num_speculative_tokens == 3

    engine, options = served(f"--api_key a b --config={path} --enable-prefix-caching --port=1")
    assert (options.port, options.api_keys, engine.enable_prefix_caching) == (1, ("a", "b"), True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("port: 1\nport: 2", "line 2 gives --port again"),
        ("api-key: [secret", "line 1 is not valid YAML"),
        ("- port", "lines like"),
        ("swap-space: 4", "--kv-cache-memory-bytes"),
        ("pipeline-parallel-size: 2", "only 1"),
        ("node-rank: 1", "below --nnodes"),
        ("nnodes: 2", "a multiple of --nnodes"),
        *((f"master-addr: '{a}'", "with no port") for a in ("", "127.0.0.1:29501", "[::1]", "a/b")),
        ("nnodes: 2\ndata-parallel-size: 2", "can't span hosts"),
        ("data-parallel-size: 2\nrecord-trace: trace", "works on one engine"),
        *((f"api-key: {empty}", "can't be empty") for empty in ("''", "", "[]")),
        ("tool-server: demo", "not implemented: have the client"),
        ("tool-call-parser: absent", "found from the model, or give none"),
        ("root-path: http://proxy/llm", "a URL's path"),
        ("root-path: /v1/", "comes before /v1"),
        ("otlp-traces-endpoint: ftp://me:secret@127.0.0.1", "must be a URL"),
        ("structured-outputs-config: {backend: other}", "backend must be one of"),
        ("structured-outputs-config: {disable_any_whitespace: 2}", "true or false"),
        ("structured-outputs-config: {enable_in_reasoning: true}", "--reasoning-parser none"),
        ("structured-outputs-config: {reasoning_parser: absent}", "reasoning_parser must be"),
        ("structured-outputs-config: {whitespace: 1}", "'whitespace' is not one of"),
        ("lora-modules: [a=b]", "needs --enable-lora"),
        ("enable-lora: true\nlora-modules: [a]", "NAME=PATH"),
        ("enable-lora: true\nlora-modules: [a=b, {name: a, path: c}]", "'a' twice"),
        ("quantization: gguf", "one of int8"),
        ("chat-template: no/such.jinja", "can't read no/such.jinja"),
        ("chat-template: '{% if %}'", "line 1"),
        ("default-chat-template-kwargs: 3", "JSON object"),
        ("hf-overrides: nothing", "hf_overrides"),
        ("ssl-certfile: no/such.pem", "--ssl-certfile"),
    ],
)
def test_a_mistake_gets_one_line(jaxserve, tmp_path, content, cause):
    (path := tmp_path / "flags.yaml").write_text(content)
    status, _, errors = jaxserve("serve", "./no/model", "--config", path, "--port", 0)
    [line] = errors.splitlines()
    assert status == 1 and cause in line and "secret" not in line


def test_flags_with_no_meaning_here_are_accepted_with_a_note(served, caplog):
    flags = "--enforce-eager -O3 --cudagraph-capture-sizes 1 2 -tp 1 --compilation_config.mode=3"
    flags += " --attention-backend FLASH_ATTN -O 2 --max-model-len auto"
    with caplog.at_level(logging.INFO, "jaxserve"):
        assert served(f"{flags} --seed 4") == served("--seed 4 --max-model-len=-1")
    assert len(caplog.messages) == 6 and "--enforce-eager has no effect" in caplog.text


def test_the_command_line_wins_over_a_negated_switch_in_the_file(served, tmp_path):
    lines = "no-enable-prefix-caching: true\nenable-log-requests: false\nenable-sleep-mode: false"
    (path := tmp_path / "flags.yaml").write_text(lines)
    assert served(f"--config {path}") == served("--no-enable-prefix-caching")
    assert served(f"--config {path} --enable-prefix-caching") == served("")


def test_an_operators_flags_reach_the_server(served):
    flags = "--root-path llm/a/ --enable-access-log --enable-log-requests"
    flags += " --disable-access-log-for-endpoints /health,/metrics"
    flags += " --structured-outputs-config.reasoning_parser qwen3"
    flags += " --structured-outputs-config.disable_any_whitespace=True"
    engine, options = served(flags)
    assert (options.root_path, options.unlogged_paths) == ("/llm/a", ("/health", "/metrics"))
    assert options.logs_access and options.logs_requests and options.reasoning_parser == "qwen3"
    assert engine.structured_outputs_config["disable_any_whitespace"] is True


def test_sleep_routes_need_the_flag_the_variable_and_one_engine(served, jaxserve, monkeypatch):
    assert not served("--enable-sleep-mode")[1].has_sleep_routes
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    assert served("--enable-sleep-mode")[1].has_sleep_routes and not served("")[1].has_sleep_routes
    for flags in ("-dp 2", "-tp 2 --nnodes 2"):
        status, _, errors = jaxserve("serve", "./no/model", "--enable-sleep-mode", *flags.split())
        assert status == 1 and "works on one" in errors


def test_a_json_flag_can_be_given_an_entry_at_a_time(served, tmp_path):
    (path := tmp_path / "flags.yaml").write_text("speculative-config: {method: mtp}")
    dotted = "--speculative-config.method ngram --speculative_config.num_speculative_tokens=3"
    dotted += f" --hf-overrides.rope_parameters.rope_theta 1e4 --config {path}"
    whole = '--speculative-config {"method":"ngram","num_speculative_tokens":3}'
    whole += ' --hf-overrides {"rope_parameters":{"rope_theta":1e4}}'
    assert served(dotted) == served(whole)
    assert standard_spelling(["--a.b=1", "--", "--c.d"], {}) == ['--a={"b": 1}', "--", "--c.d"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hf-overrides.a", "needs a value"),
        ("--hf-overrides.a --seed 1", "needs a value"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "a has a value already"),
        ("--hf-overrides.a 1 --hf_overrides={}", "not both"),
    ],
)
def test_entries_that_make_no_object_get_one_line(jaxserve, flags, cause):
    status, _, errors = jaxserve("serve", "./no/model", *flags.split())
    [line] = errors.splitlines()
    assert status == 1 and cause in line


def test_origins_and_keys_are_taken_as_vllm_takes_them(served, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    _, options = served('--allowed-origins ["https://a.example/","*"]')
    assert (options.allowed_origins, options.api_keys) == (("https://a.example", "*"), ("key",))


def test_a_value_may_open_with_a_hyphen_and_keeps_its_underscores(served):
    _, options = served("--api_key -a_b --served-model-name x_y z --served-model-name=--w")
    assert (options.api_keys, options.model_names) == (("-a_b",), ("x_y", "z", "--w"))


@pytest.mark.parametrize(
    ("command", "listed"),
    [
        ("", "train-drafter"),
        ("bench", "latency"),
        ("serve", "--api-server-count N"),
        ("run-batch", "--input-file"),
        ("bench serve", "--goodput NAME:MS"),
        *((name, "--max-model-len N") for name in ("generate", "chat", "plan", "tune")),
        *((name, "--dtype") for name in ("train-drafter", "bench throughput", "bench latency")),
        ("convert", "MODEL OUTPUT"),
        ("bench plot", "--output"),
    ],
)
def test_every_command_has_help(jaxserve, command, listed):
    status, output, _ = jaxserve(*command.split(), "--help")
    assert status == 0 and listed in output and "--enforce-eager" not in output


@pytest.mark.parametrize("flag", ["--api-keys secret", "--api-keys=secret"])
def test_a_misspelt_flag_is_named_without_its_value(jaxserve, flag):
    status, _, errors = jaxserve("serve", "./no/model", *flag.split())
    assert status == 2 and "--api-keys" in errors and "secret" not in errors


def test_a_stray_value_is_not_shown(jaxserve):
    status, _, errors = jaxserve("serve", "./no/model", "--port=1", "secret")
    assert status == 2 and "no flag takes" in errors and "secret" not in errors


def test_a_list_goes_on_after_an_equals_sign(served):
    _, options = served("--api-key=a b --served-model-name=c d --api-key=-e f")
    assert (options.api_keys, options.model_names) == (("a", "b", "-e", "f"), ("c", "d"))


@pytest.mark.parametrize("group", [(), ("bench",)])
def test_no_command_is_an_error_that_lists_them(jaxserve, group):
    status, _, errors = jaxserve(*group)
    assert status == 2 and "serve" in errors


def test_a_misspelt_switch_is_refused_even_when_off(jaxserve, tmp_path):
    (path := tmp_path / "flags.yaml").write_text("enable-prefix-cachin: false")
    status, _, errors = jaxserve("serve", "./no/model", "--config", path)
    assert status == 2 and "enable-prefix-cachin" in errors


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("api-key: ${API_KEY}", "no variable is filled in"),
        ("api-key: [good, $API_KEY]", "looks like a variable"),
        ("served-model-name: ${NAME}", "no variable is filled in"),
        ('host: ""', "host can't be empty"),
    ],
)
def test_a_value_that_was_never_filled_in_is_refused(jaxserve, tmp_path, line, cause):
    (path := tmp_path / "serve.yaml").write_text(line)
    status, _, errors = jaxserve("serve", "./no/model", "--config", path)
    assert status == 1 and cause in errors
