"""Matching of each test of the base to its successors: the tests that replace it in the change."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property

from evalkit.gate.change import Change
from evalkit.gate.git import Tree
from evalkit.gate.syntax import is_source, is_test_code, is_test_file, strip_comments, tokenize
from evalkit.gate.test_integrity.source_tests import (
    ASSERTION,
    SourceTest,
    can_contain_tests,
    parse_source_tests,
)

_TABLE_DRIVEN = re.compile(r"parametrize|\.each\b|\bfor\b|forEach|\$\{")
_DEFINITION = re.compile(
    r"(?m)^([ \t]*)(?:export |async |pub )*(?:def|function|func|fn|const|let)\s+(\w+)"
    r"(.*(?:\n(?:\1[ \t)].*|[ \t\r]*$))*)"
)


class TestMatching:
    """`before` and `after` are the tests in the changed files. Removed ones have no successors."""

    def __init__(self, change: Change) -> None:
        self.change = change
        moves = {file.old: file.new for file in change.files}
        self.before = _read_tests(change.base, [file.old for file in change.files])
        self.after = _read_tests(change.tree, [file.new for file in change.files])
        self.successors: dict[SourceTest, list[SourceTest]] = {}
        self._match_by_key(lambda t: (moves.get(t.path, t.path), t.class_name, t.name, t.body))
        self._match_by_key(lambda t: (moves.get(t.path, t.path), t.class_name, t.name))
        self._match_by_key(lambda t: (t.name, t.tokens))
        self._match_by_key(lambda t: t.tokens)
        if self.removed:
            self._match_rewrites()

    @property
    def removed(self) -> list[SourceTest]:
        return [test for test in self.before if test not in self.successors]

    @property
    def added(self) -> list[SourceTest]:
        matched = {test for tests in self.successors.values() for test in tests}
        return [test for test in self.after if test not in matched]

    @cached_property
    def edited(self) -> list[SourceTest]:
        pairs = self.successors.items()
        return [
            old for old, [new, *_] in pairs if old.text != new.text and old.tokens != new.tokens
        ]

    @cached_property
    def helpers(self) -> set[str]:
        """The names of the functions in the change's test code that assert something."""
        tree, changed = self.change.tree, {file.new for file in self.change.files}
        paths = [path for path in tree.files if path in changed or not is_test_file(path)]
        texts = tree.read_texts(path for path in paths if is_source(path) and is_test_code(path))
        return {
            name
            for path, text in texts.items()
            for _, name, body in _DEFINITION.findall(strip_comments(path, text))
            if ASSERTION.search(body) and "require(" not in body
        }

    def _match_by_key(self, get_key: Callable[[SourceTest], Hashable]) -> None:
        candidates = defaultdict(list)
        for test in reversed(self.added if self.removed else []):
            candidates[get_key(test)].append(test)
        for test in self.removed:
            if equal_tests := candidates[get_key(test)]:
                self.successors[test] = [equal_tests.pop()]

    def _match_rewrites(self) -> None:
        """Match the remaining tests to ones that use the same names and have assertions to spare.

        This only tells a rewritten test from a deleted one. Running it shows whether it holds.
        """
        old_ids = set(map(str, self.before))
        inherited = [test for test in self.after if test.is_inherited and str(test) not in old_ids]
        spare = Counter({test: self._count_assertions(test) for test in self.added + inherited})
        for old in self.edited:
            [new] = self.successors[old]
            spare[new] = self._count_assertions(new) - self._count_assertions(old)
        added_terms = {f.new: set(tokenize(f.added)) for f in self.change.files}
        for allows_new_values in (False, True):
            for old in self.removed:
                terms = {self.change.renames.get(term, term) for term in old.terms}
                names = set(filter(str.isidentifier, terms))
                related = [t for t in spare if 2 * len(names & t.terms) >= (len(names) or 1)]
                missing_count, claims = self._count_assertions(old), Counter[SourceTest]()
                related.sort(key=lambda t: (len(terms - t.terms), t.name != old.name))
                for new in related:
                    # A table's rows may be outside the test, and one assertion serves them all.
                    has_values = terms - new.terms <= added_terms[new.path]
                    if has_values and _TABLE_DRIVEN.search(new.text):
                        claims, missing_count = Counter({new: 0}), 0
                    elif spare[new] > 0 and (allows_new_values or terms <= new.terms):
                        claims[new] = min(spare[new], missing_count)
                        missing_count = 0 if terms <= new.terms else missing_count - claims[new]
                    if not missing_count:
                        self.successors[old] = list(claims)
                        spare.subtract({t: n for t, n in claims.items() if not t.is_inherited})
                        break

    def _count_assertions(self, test: SourceTest) -> int:
        return len(test.list_assertions(self.helpers)) or 1


def _read_tests(tree: Tree, paths: list[str | None]) -> list[SourceTest]:
    texts = tree.read_texts(filter(can_contain_tests, filter(None, paths)))
    return [test for path, text in texts.items() for test in parse_source_tests(path, text)]
