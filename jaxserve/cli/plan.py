"""jaxserve plan"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from jaxserve.config import EngineConfig
from jaxserve.engine.startup import describe_pooling, load_tokenizer, model_files
from jaxserve.errors import StartupError
from jaxserve.traces.trace import Entry, read_trace, tokenise
from jaxserve.tuning.cards import device_memory
from jaxserve.tuning.hit_rate import hit_rate
from jaxserve.tuning.plan import Planner
from jaxserve.tuning.plan_text import print_plan
from jaxserve.tuning.pooling_plan import plan_pooling, print_pooling_plan
from jaxserve.tuning.settings import as_flags
from jaxserve.tuning.spoilers import Spoiler, find_spoilers
from jaxserve.utils.flags import Flag, count


def plan(
    config: EngineConfig,
    trace: Annotated[Path | None, Flag("JSON Lines or CSV.", "FILE")] = None,
    device: Annotated[str, Flag("A card, such as h100, a100 or l4.", "NAME")] = "local",
    input_len: Annotated[int | None, count("In place of a trace. Default: 1024.")] = None,
    output_len: Annotated[int | None, count("In place of a trace. Default: 256.")] = None,
    concurrency: Annotated[int | None, count("Requests that must fit at once.")] = None,
    as_json: Annotated[bool, Flag("Print JSON.", name="--json")] = False,
) -> None:
    """Say whether a model fits a device, and for how many users, from its config alone."""
    if trace and (input_len or output_len):
        raise StartupError("give --trace, or --input-len and --output-len, not both")
    memory = device_memory(device, config.gpu_memory_utilization, config.tensor_parallel_size)
    if model := describe_pooling(config, model_files(config)):
        found = plan_pooling(config, model, memory)
        return print(json.dumps(found, indent=2)) if as_json else print_pooling_plan(model, found)
    planner = Planner(config, memory)
    one = Entry(place="", seconds=0, input_length=input_len or 1024, output_length=output_len)
    entries, spoilers = read_trace(trace) if trace else [one], list[Spoiler]()
    if any(entry.has_text for entry in entries):
        if (tokenizer := load_tokenizer(config)) is None:
            raise StartupError(f"{trace} has text, and the model no tokenizer: give --tokenizer")
        entries = [tokenise(entry, tokenizer) for entry in entries]
        spoilers = find_spoilers(entries, tokenizer, config.block_size)
    result = planner.plan(entries, concurrency, knows_lengths=bool(trace or input_len))
    tells_of_prefixes = any(entry.has_text or entry.hash_ids for entry in entries)
    result |= {
        "flags": result["settings"] and as_flags(result["settings"]),
        "requests": len(entries) if trace else None,
        "prefix_hit_rate": hit_rate(entries, config.block_size) if tells_of_prefixes else None,
        "spoilers": [asdict(spoiler) | {"message": str(spoiler)} for spoiler in spoilers],
    }
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_plan(result)
