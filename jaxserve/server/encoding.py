"""JSON as the server writes it."""

import json
from typing import Any

from fastapi import Response

Json = dict[str, Any]

# ASCII only: some clients split an event stream's lines at U+0085 and U+2028 too.
# A function stands for what it gives. A large reply is then built a part at a time, and other
# threads run between the parts.
to_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=lambda part: part()
).encode


def json_response(body: Json, status: int = 200) -> Response:
    return Response(to_json(body), status, media_type="application/json")
