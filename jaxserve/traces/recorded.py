"""What a full disk or a power cut may leave in a trace that `serve --record-trace` wrote."""

import logging
import re
from pathlib import Path

logger = logging.getLogger(__name__)

OPENING = '{"timestamp"'
_RECORD = re.compile(
    r'\{"timestamp": \d+, "input_length": \d+, "output_length": \d+, "block_size": \d+, '
    r'"hash_ids": \[[\d, ]*\]\}'
)
_FRAGMENTS = re.compile(r'[\0{][\0{\w", :\[\]]*')  # With no closing brace.


def without_cut_lines(text: str, path: Path) -> str:
    """A record that was added after a cut one shares its line, and is kept."""
    if not _RECORD.search(text):
        return text
    lines = text.split("\n")
    for index, line in enumerate(lines):
        start = max(line.rfind(OPENING), 0)
        whole = line[start:] if _RECORD.fullmatch(line, start) else ""
        if _FRAGMENTS.fullmatch(line.removesuffix(whole)):
            logger.warning("%s line %d has a request that was cut short", path, index + 1)
            lines[index] = whole
    return "\n".join(lines)
