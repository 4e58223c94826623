"""A plan, for people."""

import shlex

from rich.console import Console
from rich.table import Column, Table

from jaxserve.tuning.plan import Plan
from jaxserve.tuning.settings import as_flags

_PARTS = {
    "weights": "Weights",
    "drafter": "Drafter",
    "adapters": "Adapters",
    "states": "Recurrent states",
    "working": "Working memory",
    "kv_cache": "KV pool",
}


def print_plan(plan: Plan) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=100)
    device = f"{plan['device']['name']} ({_gib(plan['device']['bytes'])} GiB)"
    device = f"{plan['cards']} of {device}" if plan["cards"] > 1 else device
    verdict = "It fits" if plan["fits"] else f"It doesn't fit: {plan['problem']}"
    print(f"{plan['model']} in {plan['dtype']} on {device}. {verdict}.")
    print(f"It has {plan['parameters']:,} parameters.\n")
    memory = _table("Memory", "GiB")
    for key, label in _PARTS.items():
        if key != "states" or plan["snapshot_bytes"]:
            memory.add_row(label, _gib(plan["bytes"][key]))
    lengths = _table("Tokens", "p50", "p95", "Longest")
    for label in ("input", "output", "total"):
        lengths.add_row(label.title(), *(f"{n:,}" for n in plan[f"{label}_length"].values()))
    options = _table(
        "Requests that fit at once", "KV bytes a token", "KV tokens", "p50", "p95", "Longest"
    )
    for option in (plan, *plan["alternatives"]):
        counts = option["kv_bytes_per_token"], option["kv_cache_tokens"]
        options.add_row(
            _label(option), *(f"{n:,}" for n in (*counts, *option["requests_that_fit"].values()))
        )
    console.print(memory, "", lengths, "", options)
    print("", *_advice(plan), sep="\n")


def _advice(plan: Plan) -> list[str]:
    lines = [f"At most {plan['max_num_seqs']:,} run at once, unless --max-num-seqs says otherwise."]
    if size := plan["snapshot_bytes"]:
        lines.append(
            f"A snapshot of a request's state takes {size / 2**20:.1f} MiB of the KV pool, as "
            f"{size // plan['kv_bytes_per_token']:,} tokens do. Each request is counted with one."
        )
    if any(option["cards"] > 1 for option in (plan, *plan["alternatives"])):
        lines.append("Bytes are for each card. N replicas hold N times as many requests.")
    if plan["concurrency"] and not plan["meets_concurrency"]:
        lines.append(
            f"No setting holds {plan['concurrency']:,} requests of the p95 length in one replica."
        )
    if (rate := plan["prefix_hit_rate"]) is not None:
        lines.append(f"The trace allows a prefix hit rate of {rate:.0%}.")
    lines += [
        spoiler["message"][0].upper() + spoiler["message"][1:] for spoiler in plan["spoilers"]
    ]
    if plan["settings"]:
        lines += "", f"jaxserve serve {shlex.quote(plan['model'])} {plan['flags']}"
    return lines


def _label(option: Plan) -> str:
    return "\n".join(as_flags({k: v}) for k, v in option.get("change", {}).items()) or "As given"


def _table(first: str, *others: str) -> Table:
    return Table(
        first, *(Column(name, justify="right") for name in others), box=None, pad_edge=False
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f}"
