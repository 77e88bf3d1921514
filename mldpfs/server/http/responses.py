"""Arrow responses, and JSON responses that encode values as `--json` does."""

import json
from collections.abc import Iterable

import pyarrow as pa
from starlette.responses import JSONResponse, Response

from mldpfs.spec.json_encoding import to_json_value

ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"
BINARY_MEDIA_TYPE = "application/octet-stream"


def encode_json(value: object) -> bytes:
    """Return `value` as compact, strict JSON."""
    try:
        return json.dumps(value, default=to_json_value, allow_nan=False, separators=(",", ":")).encode()
    except ValueError:  # NaN or an infinity, which only the slower recursive conversion replaces
        return encode_json(to_json_value(value))


class JsonResponse(JSONResponse):
    """A JSON response that also accepts bytes, times, decimals and NaN."""

    def render(self, content: object) -> bytes:
        return encode_json(content)


def make_arrow_response(schema: pa.Schema, batches: Iterable[pa.RecordBatch], headers: dict[str, str]) -> Response:
    """Return a response whose body is an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return Response(memoryview(sink.getvalue()), headers=headers, media_type=ARROW_MEDIA_TYPE)
