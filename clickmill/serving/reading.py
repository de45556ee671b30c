"""Reads requests for a model: small ones in the worker itself, and the others in a sandbox."""

from enum import Enum, auto

from clickmill.scorer.scorer import Scorer
from clickmill.serving import bodies
from clickmill.serving.bodies import Converted, Parse, TooLarge
from clickmill.serving.sandbox import MOST_MEMORY, MOST_SECONDS, OverLimit, Sandbox

#: Text of so many bytes stays far within the sandbox's limits, whatever it holds.
SMALL_BYTES = 2**13
#: So does longer JSON in ASCII, without escapes, if it has only so many rows and short strings.
PLAIN_BYTES, PLAIN_OBJECTS, PLAIN_STRING = 2**15, 128, 256
MEDIUM_BYTES = 2**20


class Size(Enum):
    """What a body may cost to read. Each size has its own queue, and waits for no other."""

    SMALL, MEDIUM, LARGE = auto(), auto(), auto()


def size_of(parse: Parse, content: bytes) -> Size:
    if parse is bodies.parquet_body or len(content) > MEDIUM_BYTES:
        return Size.LARGE
    if len(content) <= SMALL_BYTES or (parse is not bodies.csv_body and _is_plain(content)):
        return Size.SMALL
    return Size.MEDIUM


def _is_plain(content: bytes) -> bool:
    if len(content) > PLAIN_BYTES or not content.isascii() or b"\\" in content:
        return False
    longest = max(map(len, content.split(b'"')[1::2]), default=0)
    return longest <= PLAIN_STRING and content.count(b"{") <= PLAIN_OBJECTS


class Reader:
    """Turns bodies into arrays, at a bounded cost for each. Close it to end its processes."""

    def __init__(self) -> None:
        self._sandbox = Sandbox(bodies.__name__, processes=len(Size) - 1)

    def read(self, size: Size, parse: Parse, content: bytes, scorer: Scorer) -> Converted:
        arguments = parse, content, scorer.inputs_json
        if size is Size.SMALL:
            return bodies.convert(*arguments)
        try:
            return self._sandbox.call(bodies.convert, *arguments)
        except OverLimit:
            raise TooLarge(
                f"The body takes over {MOST_MEMORY // 10**6} MB or {MOST_SECONDS} s to decode. "
                "Split it, and leave out very long values."
            ) from None

    def close(self) -> None:
        self._sandbox.close()
