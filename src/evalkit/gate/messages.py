"""Length-prefixed messages between a suite's process and its agent's process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import BinaryIO

_HEADER_BYTES = 8


def frame_message(message: bytes) -> bytes:
    return len(message).to_bytes(_HEADER_BYTES) + message


def read_messages(file: BinaryIO) -> Iterator[bytes]:
    """Yield each complete message of `file`, until its connection closes."""
    with contextlib.suppress(ConnectionError):
        while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
            size = int.from_bytes(header)
            if len(message := file.read(size)) == size:
                yield message


async def aread_messages(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Like `read_messages`, without blocking the event loop."""
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            yield await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER_BYTES)))
