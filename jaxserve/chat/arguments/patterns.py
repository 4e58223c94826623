"""A string's `pattern` and `format`, as regular expressions for Lark."""

import re

from jaxserve.errors import RequestError
from jaxserve.utils.checks import brief

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR_MINUTE})"
_SPAN = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|([0-9]+[YMD]){{1,3}}({_SPAN})?|{_SPAN})",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[!#-;=?-\[\]_a-z~]+",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}

_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_CHARACTER = re.compile(r"\\.|.", re.DOTALL)
_ANCHORS = {r"\A": "^", r"\z": "$"}
# A slash or a line break would end the expression, and a schema's classes are of ASCII only.
_IN_LARK = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


def searching_for(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored. Lark's matches the whole."""
    parts = [_ANCHORS.get(part, part) for part in _PART.findall(pattern)]
    if parts[-1:] == ["\\"]:
        raise RequestError("tools", f"have the pattern {brief(pattern)}, which is unfinished")
    unanchored = "".join(part for part in parts if part not in ("^", "$"))
    body = _CHARACTER.sub(lambda part: _IN_LARK.get(part[0], part[0]), unanchored)
    before, after = ("" if anchor in parts else "(?s:.*)" for anchor in "^$")
    return f"/{before}(?:{body}){after}/"
