"""The readers that are fuzzed. Each module's `list_parsers` runs in a process of its own."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import evalkit as ek


def encode_json(value):
    return json.dumps(value).encode()


class Parser(NamedTuple):
    """A reader, valid input for it, and the errors that it may raise.

    `sample` is bytes, or data that `encode` turns into bytes after it is mutated. With `fixed`,
    bytes are changed in place, as on a failing disk, and none is moved.
    """

    sample: object
    read: Callable[[bytes], object]
    refusals: object = ek.ConfigError
    encode: Callable[[object], bytes] = encode_json
    fixed: bool = False


def create_file_reader(name, read):
    """Return a function that writes its argument to the file `name`, and calls `read` on it."""

    def write_and_read(raw):
        Path(name).unlink(missing_ok=True)  # The previous file may still be open.
        Path(name).write_bytes(raw)
        return read(Path(name))

    return write_and_read
