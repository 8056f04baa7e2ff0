"""A cache for functions of a text, whose memory is bounded by the length of those texts.

The checks of a grader read the same replies, and so do the mutants of a transcript.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, cast

MAX_CACHED_CHARACTERS = 2_000_000

_ENTRY_OVERHEAD_CHARACTERS = 200


class _ResultCache(dict[tuple[Any, ...], Any]):
    """Maps a function, its text and its other arguments to its result."""

    _character_count = 0

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        function, text, arguments = key
        result = function(text, *arguments)
        if (size := len(text) + _ENTRY_OVERHEAD_CHARACTERS) <= MAX_CACHED_CHARACTERS:
            self._character_count += size
            if self._character_count > MAX_CACHED_CHARACTERS:
                self.clear()
                self._character_count = size
            self[key] = result
        return result


_RESULTS = _ResultCache()


def cache_by_text[F: Callable[..., Hashable]](function: F) -> F:
    """Cache a pure `function` of a text and of further positional, hashable arguments."""

    @wraps(function)
    def get_result(text: str, *arguments: Hashable) -> Any:
        return _RESULTS[function, text, arguments]

    return cast(F, get_result)
