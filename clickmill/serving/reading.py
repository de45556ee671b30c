"""Reads requests for a model: small ones in the worker itself, and the others in a sandbox."""

from clickmill.scorer.scorer import Scorer
from clickmill.serving import bodies
from clickmill.serving.bodies import Converted, Parse, TooLarge
from clickmill.serving.sandbox import MOST_MEMORY, MOST_SECONDS, OverLimit, Sandbox

#: Text of so many bytes stays far within the sandbox's limits, whatever it holds.
SMALL_BYTES = 2**13


class Reader:
    """Turns bodies into arrays, at a bounded cost for each. Close it to end its processes."""

    def __init__(self) -> None:
        self._sandbox = Sandbox(bodies.__name__)

    def read(self, parse: Parse, content: bytes, scorer: Scorer) -> Converted:
        arguments = parse, content, scorer.inputs_json
        if len(content) <= SMALL_BYTES and parse is not bodies.parquet_body:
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
