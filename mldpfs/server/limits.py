"""The server's defaults and per-request limits, and the errors for exceeding them."""

from mldpfs.errors import MldpfsError

DEFAULT_PORT = 8642
DEFAULT_TIMEOUT_SECONDS = 30.0  # until the response starts
MAX_PAGE_ROWS = 10_000
MAX_PAGE_BYTES = 64 << 20
MAX_PAGE_VALUES = 2_000_000  # applies to JSON, which needs a Python object per value
MAX_FILTER_CHARACTERS = 10_000
MAX_FILTER_MEMORY_BYTES = 2 << 30
MAX_CONCURRENT_FILTERS = 4


class RequestTooLarge(MldpfsError):
    """A request exceeds a size or memory limit."""


class RequestTimeout(MldpfsError):
    """A request exceeds the server's timeout. A retry may succeed."""
