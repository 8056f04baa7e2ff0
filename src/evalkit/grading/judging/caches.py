"""Caches of complete, valid answers, keyed by a digest of the judge and its prompt."""

import json

from pydantic import TypeAdapter

from evalkit._utils.records import frozen
from evalkit.grading.judging.answers import Verdict
from evalkit.grading.judging.prompt import Question
from evalkit.results.judgment import VerdictCache

_VERDICTS = TypeAdapter(list[Verdict])


@frozen
class StoreCache:
    """Verdicts in the store: in criteria order, and without names, which may contain a secret."""

    _store: VerdictCache

    def get_verdicts(self, key: str, question: Question) -> dict[str, Verdict] | None:
        """Return the verdicts by check name, or `None` if they are absent or corrupt."""
        if (serialized := self._store.get_verdict(key)) is None:
            return None
        try:
            verdicts = _VERDICTS.validate_python(json.loads(serialized))
            return dict(zip(question.criteria, verdicts, strict=True))
        except ValueError:
            return None

    def add_verdicts(self, key: str, question: Question, verdicts: dict[str, Verdict]) -> None:
        rows = [{**verdicts[name].model_dump(), "name": ""} for name in question.criteria]
        self._store.cache_verdict(key, json.dumps(rows))


class MemoryCache:
    """Verdicts that last for one run."""

    def __init__(self) -> None:
        self._verdicts: dict[str, dict[str, Verdict]] = {}

    def get_verdicts(self, key: str, _question: Question) -> dict[str, Verdict] | None:
        return self._verdicts.get(key)

    def add_verdicts(self, key: str, _question: Question, verdicts: dict[str, Verdict]) -> None:
        self._verdicts[key] = verdicts


type JudgeCache = StoreCache | MemoryCache
