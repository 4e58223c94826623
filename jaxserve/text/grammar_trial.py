"""Tries a large or risky grammar in a process of its own, before this one compiles it.

llguidance recurses along a chain of rules or `$ref`s until the stack overflows, which ends the
process, and it can't be interrupted.
"""

import math
import re
import subprocess
import sys
from functools import lru_cache

_HARMLESS_CHARACTERS = 8192  # Too few to spell a grammar that deep or that slow.
_HARMLESS_COUNT = 4096
_COUNT = re.compile(r"""(?:\{|~|"min(?:Length|Items|Properties)":)\s*0*(\d{1,99})""")
_TERMINAL = re.compile(r"^[ \t]*_?[A-Z][\w-]*[ \t]*:", re.MULTILINE)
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
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # If nobody is left to end it.
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
threading.stack_size(2**20)
threading.Thread(target=attempt, args=[sys.stdin.read()]).start()
"""


def may_force_much(lark: str) -> bool:
    """Whether a few characters may stand for a vast text: by counts, or by terminals that nest."""
    counts = (int(count) for count in _COUNT.findall(lark))
    is_counted = sum(math.log(max(count, 1)) for count in counts) > math.log(_HARMLESS_COUNT)
    return is_counted or len(_TERMINAL.findall(lark)) > 1


def try_grammar(source: str, is_risky: bool = False) -> None:
    if is_risky or len(source) > _HARMLESS_CHARACTERS:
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
        chain = "its rules, references or optional properties form too long a chain"
        raise ValueError(f"it takes over 256 MiB, or {chain}")
    trial.check_returncode()
