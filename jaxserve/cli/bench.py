"""jaxserve bench"""

from pathlib import Path
from typing import Annotated

from jaxserve.bench.offline import Prompts, measure_latency, measure_throughput, random_prompts
from jaxserve.bench.plot import check_plottable, plot_latency
from jaxserve.bench.report import claim_file, save_result
from jaxserve.cli.dataset_flags import Dataset
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import Started, start_engine
from jaxserve.utils.flags import Flag, argument, count
from jaxserve.utils.json_records import read_records
from jaxserve.utils.profiling import make_profile_folder

Samples = Annotated[int, count("Samples of each prompt.", "--n")]
OutputJson = Annotated[Path | None, Flag("Write the result to this file.")]
Profile = Annotated[Path | None, Flag("Write an XLA profile here.", "DIR")]


def throughput(
    config: EngineConfig,
    *,
    dataset: Dataset,
    n: Samples = 1,
    output_json: OutputJson = None,
    profile: Profile = None,
) -> None:
    """Measure an engine in this process, with every prompt arriving at once."""
    started = _start(config, output_json, profile)
    prompts = _prompts(started, dataset, config.seed or 0)
    started.engine.runner.warm_up()
    result = measure_throughput(started, prompts, n, profile)
    print(
        "Throughput: {requests_per_second:.2f} requests/s, {tokens_per_second:.2f} total tokens/s, "
        "{output_tokens_per_second:.2f} output tokens/s\n"
        "Prefix cache hit rate: {prefix_cache_hit_rate:.1f}%".format(**result)
    )
    if output_json:
        save_result(result, output_json)


def latency(
    config: EngineConfig,
    input_len: Annotated[int, count("Tokens in each prompt.")] = 32,
    output_len: Annotated[int, count("Tokens to generate.")] = 128,
    batch_size: Annotated[int, count("Prompts in the batch.")] = 8,
    n: Samples = 1,
    num_iters_warmup: Annotated[int, count("Untimed batches.", least=0)] = 10,
    num_iters: Annotated[int, count("Timed batches.")] = 30,
    output_json: OutputJson = None,
    profile: Profile = None,
) -> None:
    """Measure how long an engine in this process takes over one batch."""
    started = _start(config, output_json, profile)
    started.engine.runner.warm_up()
    batch = random_prompts(started, batch_size, input_len, output_len)
    result = measure_latency(started, batch, n, num_iters_warmup, num_iters, profile)
    print(f"Mean latency: {result['avg_latency']:.4f} s")
    for share, seconds in result["percentiles"].items():
        print(f"p{share} latency: {seconds:.4f} s")
    if output_json:
        save_result(result, output_json)


def plot(
    results: Annotated[list[Path], argument("Files that `bench serve` saved.", "RESULT")],
    output: Annotated[Path, Flag("A PNG, SVG or PDF file.")] = Path("latency.png"),
) -> None:
    """Plot latency against load, with a line for each --label."""
    records = [record for path in results for record in read_records(path)]
    for place, result in records:
        check_plottable(result, place)
    plot_latency([result for _, result in records], output)
    print(f"Saved {output}")


def _start(config: EngineConfig, output_json: Path | None, profile: Path | None) -> Started:
    if output_json:
        claim_file(output_json)
    if profile:
        make_profile_folder(profile)
    return start_engine(config, favours_latency=False)


def _prompts(started: Started, dataset: Dataset, seed: int) -> Prompts:
    is_plain = dataset.dataset_name == "random" and not dataset.random_prefix_len
    if started.inputs.tokenizer is None and is_plain and not dataset.random_range_ratio:
        input_len = dataset.input_len or dataset.random_input_len
        output_len = dataset.output_len or dataset.random_output_len
        return random_prompts(started, dataset.size, input_len, output_len)
    tokenizer = started.inputs.require_tokenizer("this data set")
    requests = dataset.requests(tokenizer, seed, seed)
    return [(request.token_ids(tokenizer), request.output_len) for request in requests]
