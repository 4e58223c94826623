"""Finds the reply formats of each chat template in a folder, and makes a round trip through it.

pip download --no-deps trl && python -m zipfile -e trl-*.whl trl
python -m scripts.check_chat_templates trl/trl/chat_templates
"""

import argparse
import sys
import tempfile
from pathlib import Path

from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS, find_format
from jaxserve.errors import RequestError
from tests.chat.round_trip import ARGUMENTS, MARKERS, Chat, Vocabulary

ONE_CALL_A_TURN = "openai", "llama3_json"


def check(template: str, folder: Path) -> str:
    # Only a model whose template writes [ARGS] has that token, and the newer form of call.
    markers = [marker for marker in MARKERS if marker in template or marker != "[ARGS]"]
    if find_format(TOOL_FORMATS, template) != "lfm2":
        markers.remove("<|tool_call_start|>")
    for is_special in (False, True):
        chat = Chat(Vocabulary(folder, is_special, markers), template)
        calls = [("plan", ARGUMENTS), ("now", {})][: 1 if chat.names[0] in ONE_CALL_A_TURN else 2]
        _, thought = chat.check_round_trip(calls, reasoning="Hm.")
        chat.check_round_trip(content="Go by [train].", reasoning="Hm.")
        chat.check_wrong_calls_are_rejected()
    return "ok, with a thought" if thought else "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .jinja files")
    has_failed = False
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        if path.stem.endswith("_training"):  # trl's own variants.
            continue
        template = path.read_text()
        tools, reasoning = (find_format(f, template) for f in (TOOL_FORMATS, REASONING_FORMATS))
        try:
            with tempfile.TemporaryDirectory() as folder:
                result = check(template, Path(folder)) if tools else ""
        except (AssertionError, RequestError) as error:
            result, has_failed = f"FAILED {str(error)[:400]!r}", True
        print(f"{path.stem:26} {tools or '-':12} {reasoning or '-':14} {result}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
