"""Regular expressions that are compiled on first use."""

import re
from typing import Any, cast


class _LazyPattern:
    def __init__(self, source: str, flags: int) -> None:
        self._source, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(re.compile(self._source, self._flags), name)
        return value


def compile_lazily(source: str, flags: int = 0) -> re.Pattern[str]:
    """Return a stand-in for `re.compile(source, flags)`, for a module's constants.

    Compiling the patterns that a run never uses would take a tenth of its cold start.
    """
    return cast(re.Pattern[str], _LazyPattern(source, flags))
