"""`--enable-log-requests`: a line as each prompt enters the engine, and one as it leaves.

The fields are JSON in ASCII, so nothing that a client sends can start a line or drive a terminal.
"""

import json
import logging

from jaxserve.server.request_record import RequestRecord

logger = logging.getLogger(__name__)


def log_arrival(record: RequestRecord) -> None:
    fields = {
        "id": record.request.request_id,
        "model": record.model_name,
        "prompt_tokens": len(record.request.prompt_token_ids),
    }
    logger.info("Received %s", json.dumps(fields | record.parameters()))


def log_end(record: RequestRecord) -> None:
    fields = {
        "id": record.request.request_id,
        "finish_reasons": sorted(record.finish_reasons),
        "completion_tokens": record.num_generated,
        "cached_tokens": record.num_cached,
    }
    logger.info("Finished %s", json.dumps(fields | record.latencies()))
