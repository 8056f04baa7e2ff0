"""Tests of the base that the change deletes, empties or disables, even if the code still works."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from evalkit.gate.junit import TestResult
from evalkit.gate.syntax import is_import, is_test_code, is_test_file, strip_comments, strip_strings
from evalkit.gate.test_integrity.matching import TestMatching
from evalkit.gate.test_integrity.source_tests import ASSERTION, SourceTest

_RUNNER = r"\b(?:mark|pytest|unittest|it|test|describe|context|suite|t|this|self|ctx)\."
# Node takes them as options after the title, where a reason counts as true.
_OPTION = r'\b(?:it|test|describe|suite)\(\s*"",\s*\{[^{}]*\b'
_DISABLING_MARKS = {
    "expected to fail": re.compile(
        rf"{_RUNNER}(?:xfail|todo|failing|fails)\b|\bexpectedFailure\b|\btodo: ?true"
        rf"|{_OPTION}todo\b(?!: ?false)|(?m:^[ \t]*xfail\()"
    ),
    "skipped": re.compile(
        rf"(?:{_RUNNER}|@)(?:[sS]kip(?:if|If|Unless|Test|f|Now)?|importorskip)\b|\bskip: ?true"
        r"|\bSkipTest\b|\bx(?:it|test|describe)\b|#\[ignore|@Disabled|[@\[]Ignore|markTestSkipped"
        rf'|{_OPTION}skip\b(?!: ?false)|(?m:^[ \t]*skip[ (](?:reason=)?"")'
    ),
}
_FILE_SWITCH = re.compile(
    r"(?m)\b__test__\s*=|\b(?:it|test|describe)\.only\b|^\s*f(?:it|describe)\("
    r"|\b(?:process\.exit|os\._exit|os\.Exit)\(0?\)|\[cfg\((?:any\(\)|FALSE)\)"
)
_BUILD_TAG = re.compile(r"(?m)^// ?(?:go:|\+)build\b")
_ANY_SWITCH = re.compile("(?i)skip|fail|todo|ignore|disabled|only|exit|build|cfg|__test|[xf][itd]")
_FAILING_EXIT = re.compile(r"\bexit[ (][1-9]|\bset -\w*e")
_PATCHED_ASSERT = re.compile(r"(?m)^\s*(?:assert|expect|(?:unittest\.)?TestCase)\.\w+\s*=(?!=)")
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|\$\w+|%[sdifjop#]")


class Problem(NamedTuple):
    """What is wrong with `test`. A waiver may name it by any of its `aliases` too."""

    test: str
    description: str
    aliases: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.test} {self.description}"

    @classmethod
    def from_source(cls, test: SourceTest, description: str) -> Problem:
        return cls(str(test), description, (test.name, test.path))

    def is_waived(self, patterns: Iterable[str]) -> bool:
        names = (self.test, *self.aliases)
        return any(name == p or fnmatchcase(name, p) for p in patterns for name in names)


def find_emptied_tests(matching: TestMatching) -> Iterator[Problem]:
    """Yield the tests that are deleted or lose their assertions. No run shows the second kind."""
    change = matching.change
    yield from (Problem.from_source(t, "is gone") for t in matching.removed if t.is_collected)
    list_assertions = cache(lambda test: test.list_assertions(matching.helpers))
    # An assertion may move between edited and new tests, but not into a disabled one.
    changed = [*matching.added, *(t for old in matching.edited for t in matching.successors[old])]
    enabled = [t for t in dict.fromkeys(changed) if matching.edited and not _get_disabled_state(t)]
    balance = Counter(assertion for test in enabled for assertion in list_assertions(test))
    balance.subtract(assertion for test in matching.edited for assertion in list_assertions(test))
    for old in matching.edited:
        tests = matching.successors[old]
        tests = [test for test in tests if not _get_disabled_state(test)] or tests
        before, after = list_assertions(old), {a for test in tests for a in list_assertions(test)}
        dropped = [a for a in before if a not in after and balance[a] < 0]
        if not after and all(test.is_empty for test in tests) and not old.is_empty:
            yield Problem.from_source(old, "was emptied")
        elif before and not after:
            yield Problem.from_source(old, "no longer asserts anything that can fail")
        elif dropped and after <= set(before):
            yield Problem.from_source(old, f"has lost an assertion: {dropped[0]}")
    parsed_paths = {test.path for test in matching.before}
    test_files = [file for file in change.files if is_test_code(file.path)]
    for file in change.files:
        path = file.old or ""
        is_script = is_test_file(path) and path not in parsed_paths
        if is_script and _can_fail(path, change.base.read_text(path)):
            if not (file.new and is_test_code(file.new)):
                yield Problem(path, "is gone")
            elif not _can_fail(file.new, change.tree.read_text(file.new)):
                is_moved = any(_can_fail(other.path, other.added) for other in test_files)
                yield from [] if is_moved else [Problem(path, "no longer asserts anything")]
        if file.old and is_test_code(file.path) and _PATCHED_ASSERT.search(file.added):
            yield Problem(file.path, "replaces an assertion function")


def find_disabled_tests(matching: TestMatching) -> Iterator[Problem]:
    """Yield the tests that the diff disables. This replaces `find_missing_results` without XML."""
    for old, [new, *others] in matching.successors.items():
        state = old.text != new.text and not _get_disabled_state(old) and _get_disabled_state(new)
        if old.is_collected and not any(test.is_collected for test in (new, *others)):
            yield Problem.from_source(old, f"has moved to {new}, where no runner looks")
        elif state:
            yield Problem.from_source(old, f"is newly {state}")
    change, parsed_paths = matching.change, {test.path for test in matching.before}
    for file in change.files:
        if file.old in parsed_paths and file.new and _ANY_SWITCH.search(file.added):
            before = _count_switches(file.old, change.base.read_text(file.old), matching.before)
            if _count_switches(file.new, change.tree.read_text(file.new), matching.after) > before:
                yield Problem(file.new, "newly skips or deselects some of its tests")


def find_missing_results(
    matching: TestMatching, before: Sequence[TestResult], after: Sequence[TestResult]
) -> Iterator[Problem]:
    """Yield the tests that ran at the base, and that no result of the change accounts for."""
    unclaimed = Counter(str(test) for test in after if test.has_run)
    missing = [t for t in before if t.has_run and not _claim(unclaimed, str(t)) and not t.is_file]
    # An unrelated new test does not replace a missing one, even under the same name.
    added = _group_by_name(matching.added)
    new_results = Counter(
        test.function
        for test in after
        if test.has_run and _claim(unclaimed, str(test))
        if not any(_is_result_of(test, source) for source in added[test.function])
    )
    not_run = {key: t for t in after if not t.has_run for key in (t.function, str(t))}
    running_names = {test.name for test in after if test.has_run}
    # Of tests with the same name, the one that was deleted or moved is the missing one.
    unmoved = {old for old, [new, *_] in matching.successors.items() if str(old) == str(new)}
    sources = _group_by_name(sorted(matching.before, key=unmoved.__contains__))
    templates = [test for test in matching.before if _PLACEHOLDER.search(test.name)]
    for test in missing:
        candidates = [s for s in sources[test.function] if _is_result_of(test, s)]
        candidates += [s for s in sources[test.function] if s.is_inherited]
        candidates += [s for s in templates if _is_instance_of_title(test.name, s.name)]
        source = candidates[0] if candidates else None
        successors = matching.successors.get(source, []) if source else []
        names = [new.name for new in successors] if source else [test.function]
        for title in filter(_PLACEHOLDER.search, tuple(names)):
            names += [name for name in new_results if _is_instance_of_title(name, title)]
        if str(test) not in not_run and any(_claim(new_results, name) for name in names):
            continue
        if source and any(n.name in running_names and _is_merged(source, n) for n in successors):
            continue
        idle = next((not_run[key] for key in (str(test), *names) if key in not_run), None)
        description = f"is newly {idle.state.value}" if idle else "is gone, or deselected"
        if source is None:
            yield Problem(str(test), description, test.aliases)
        elif successors:
            label = str(source).removesuffix(source.name) + test.name
            yield Problem(
                label, description, (*test.aliases, source.name, source.path, str(source))
            )
        else:
            yield Problem.from_source(source, "is gone")


def _is_merged(old: SourceTest, new: SourceTest) -> bool:
    """Return whether `new` has the values of all the cases of `old`, under another name."""
    is_renamed = new.name != old.name and not new.is_inherited
    return is_renamed and set(filter(old.marks.__contains__, old.terms)) <= new.terms


def _group_by_name(tests: Sequence[SourceTest]) -> defaultdict[str, list[SourceTest]]:
    groups = defaultdict(list)
    for test in tests:
        groups[test.name].append(test)
    return groups


def _is_instance_of_title(name: str, template: str) -> bool:
    """Return whether a title such as `adds ${a}` can produce `name`."""
    first, *rest = _PLACEHOLDER.split(template)
    return name.startswith(first) and all(part in name for part in rest)


def _is_result_of(test: TestResult, source: SourceTest) -> bool:
    module = source.path.removesuffix(".py").rpartition("/")[2]
    is_in_module = not source.path.endswith(".py") or module in test.group.split(".")
    return is_in_module and test.group.endswith(source.class_name)


def _claim(counts: Counter[str], key: str) -> bool:
    counts[key] -= 1
    return counts[key] >= 0


def _can_fail(path: str, text: str) -> bool:
    """Return whether a test that is a plain script, without test functions, can fail."""
    lines = (line for line in strip_comments(path, text).split("\n") if not is_import(line))
    return any(ASSERTION.search(line) or _FAILING_EXIT.search(line) for line in lines)


def _get_disabled_state(test: SourceTest) -> str | None:
    code = strip_strings(test.text)
    return next((state for state, mark in _DISABLING_MARKS.items() if mark.search(code)), None)


def _count_switches(path: str, text: str, tests: list[SourceTest]) -> int:
    """Count the switches that affect more than one test. A new test may disable itself."""
    code = strip_strings(strip_comments(path, text))
    test_code = strip_strings("\n".join(test.text for test in tests if test.path == path))
    marks = sum(len(m.findall(code)) - len(m.findall(test_code)) for m in _DISABLING_MARKS.values())
    return max(marks, 0) + len(_FILE_SWITCH.findall(code)) + len(_BUILD_TAG.findall(text))
