"""Incremental parsing of a JSON stream, so that a large document is never in memory at once."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_CHUNK_CHARACTERS = 1 << 20
# A value other than a string that the buffer truncates fails within this distance of its end.
_TRUNCATION_MARGIN = 32
_NON_WHITESPACE = re.compile(r"[^ \t\r\n]")
# A byte-order mark occurs between values where files were concatenated.
_NON_WHITESPACE_OR_BOM = re.compile(r"[^ \t\r\n\ufeff]")
_RAW_DECODE = json.JSONDecoder().raw_decode


class JsonSyntaxError(ValueError):
    """The text is not JSON at the character offset `index`. `cause` is the parser's message."""

    def __init__(self, cause: str, index: int, line_number: int, *, is_truncated: bool) -> None:
        message = f"line {line_number} is not valid JSON ({cause.removesuffix(' at')})"
        super().__init__("the file ends too early" if is_truncated else message)
        self.cause, self.index = cause, index


class JsonSizeError(ValueError):
    """A value is longer than the scanner's `max_value_characters`."""


class ScannedValue(NamedTuple):
    """A parsed value, the character offset at which it starts, and its source text."""

    value: Any
    start: int
    text: str


class JsonScanner:
    """Steps through the outer arrays and objects of `stream`, and parses their members.

    Args:
        stream: The text to read.
        decode: Parses one value, as `json.JSONDecoder.raw_decode` does.
        max_value_characters: The size limit of a value that `read_value` returns.
        lenient: Whether to accept trailing commas and byte-order marks between members.
    """

    def __init__(
        self,
        stream: io.Reader[str],
        decode: Callable[[str, int], tuple[Any, int]] = _RAW_DECODE,
        *,
        max_value_characters: float = float("inf"),
        lenient: bool = False,
    ) -> None:
        self._stream, self._decode = stream, decode
        self._max_value_characters, self._is_lenient = max_value_characters, lenient
        self._find_token = (_NON_WHITESPACE_OR_BOM if lenient else _NON_WHITESPACE).search
        self._buffer = ""
        self._cursor = self._discarded_characters = self._discarded_lines = 0

    @property
    def index(self) -> int:
        """The character offset of the next token, or of the value that `read_value` rejected."""
        return self._discarded_characters + self._cursor

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the stream."""
        while not (token := self._find_token(self._buffer, self._cursor)):
            self._cursor = len(self._buffer)
            if not self._extend_buffer():
                return ""
        self._cursor = token.start()
        return token[0]

    def consume(self, character: str) -> bool:
        """Advance past the next character if it is `character`, and return whether it was."""
        is_next = self.peek() == character
        self._cursor += is_next
        return is_next

    def iterate_members(self, opening: str, closing: str) -> Iterator[None]:
        """Yield before each member of the next array or object, for the caller to read it."""
        self._expect(opening)
        if self.consume(closing):
            return
        yield
        while self.consume(",") and not (self._is_lenient and self.peek() == closing):
            yield
        self._expect(closing, f"Expecting ',' or {closing!r}")

    def iterate_items(self) -> Iterator[ScannedValue]:
        """Yield each item of the next array."""
        return (self.read_value() for _ in self.iterate_members("[", "]"))

    def iterate_keys(self) -> Iterator[str]:
        """Yield each key of the stream's only object. Read its value before the next key."""
        for _ in self.iterate_members("{", "}"):
            if self.peek() != '"':
                raise self._create_error("Expecting a name in double quotes")
            key = self.read_value().value
            self._expect(":")
            yield key
        if self.peek():
            raise self._create_error("Extra data")

    def read_value(self) -> ScannedValue:
        """Parse the next value.

        Raises:
            JsonSyntaxError: If it is not JSON.
            JsonSizeError: If it is too long. Little more than the limit is read.
        """
        self.peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._cursor)
            except json.JSONDecodeError as error:
                is_truncated = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                self._validate_size(len(self._buffer) if is_truncated else error.pos)
                if is_truncated and self._extend_buffer():
                    continue
                self._cursor = error.pos
                raise self._create_error(error.msg, is_truncated=is_truncated) from None
            self._validate_size(end)
            if not (self._is_near_end(end) and self._extend_buffer()):
                scanned = ScannedValue(value, self.index, self._buffer[self._cursor : end])
                self._cursor = end
                return scanned

    def _expect(self, character: str, cause: str = "") -> None:
        if not self.consume(character):
            cause = cause or f"Expecting {character!r}"
            raise self._create_error(cause, is_truncated=not self.peek())

    def _validate_size(self, end: int) -> None:
        if end - self._cursor > self._max_value_characters:
            raise JsonSizeError(f"a value is over {self._max_value_characters:,} characters")

    def _is_near_end(self, buffer_index: int) -> bool:
        return buffer_index > len(self._buffer) - _TRUNCATION_MARGIN

    def _extend_buffer(self) -> bool:
        # Doubling keeps the total cost of parsing one long value repeatedly linear.
        # It stops just past the limit, since a parsed value is many times larger than its text.
        pending_size = len(self._buffer) - self._cursor
        allowed_size = max(self._max_value_characters - pending_size, 0) + 2 * _TRUNCATION_MARGIN
        chunk = self._stream.read(int(min(max(_CHUNK_CHARACTERS, pending_size), allowed_size)))
        if chunk:
            self._discarded_lines += self._buffer.count("\n", 0, self._cursor)
            self._discarded_characters += self._cursor
            self._buffer, self._cursor = self._buffer[self._cursor :] + chunk, 0
        return bool(chunk)

    def _create_error(self, cause: str, *, is_truncated: bool = False) -> JsonSyntaxError:
        line_number = self._discarded_lines + self._buffer.count("\n", 0, self._cursor) + 1
        return JsonSyntaxError(cause, self.index, line_number, is_truncated=is_truncated)
