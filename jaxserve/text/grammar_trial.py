"""Tries a large grammar in a process of its own, before this one compiles it.

llguidance recurses along a chain of rules or `$ref`s until the stack overflows, which ends the
process, and it can't be interrupted.
"""

import subprocess
import sys
from functools import lru_cache

_HARMLESS_CHARACTERS = 8192  # Too few to spell a grammar that deep or that slow.
_SECONDS = 10

# Its stack is an eighth of a usual thread's, so what passes here has room to spare. Faults that
# llguidance reports are left for the real compile, which knows the vocabulary.
_TRIAL = """
import resource, sys, threading
from llguidance import LLMatcher, LLTokenizer

def attempt(source):
    LLMatcher.validate_grammar(source)
    LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2**20)
threading.Thread(target=attempt, args=[sys.stdin.read()]).start()
"""


def try_grammar(source: str) -> None:
    if len(source) > _HARMLESS_CHARACTERS:
        _run_trial(source)


@lru_cache(maxsize=64)  # An agent sends the same tools with every turn.
def _run_trial(source: str) -> None:
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        trial = subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it takes more than {_SECONDS} seconds") from None
    if trial.returncode < 0:
        raise ValueError("its rules, references or optional properties form too long a chain")
    trial.check_returncode()
