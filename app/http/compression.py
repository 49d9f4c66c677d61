"""Compressed request bodies."""

import zlib

from headrace.app.errors import ApiError
from headrace.engine.errors import InvalidRequestError

_ENCODINGS = ("gzip", "x-gzip", "deflate")
_EITHER_HEADER = 32 + zlib.MAX_WBITS  # gzip's or zlib's


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """Never unpacks more than `limit` bytes."""
    if encoding not in _ENCODINGS:
        message = f"Content-Encoding {encoding!r} is not supported. Send gzip, deflate or none."
        headers = {"accept-encoding": "gzip, deflate"}
        raise ApiError(415, message, code="unsupported_encoding", headers=headers)
    stream = zlib.decompressobj(_EITHER_HEADER)
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequestError(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        message = f"The body unpacks to more than {limit} bytes (--max-body-bytes)."
        raise ApiError(413, message, code="body_too_large")
    if not stream.eof or stream.unused_data:
        raise InvalidRequestError(f"the body is not one whole {encoding} stream")
    return plain
