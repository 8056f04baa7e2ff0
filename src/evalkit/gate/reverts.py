"""Detection of changes that revert an earlier fix commit.

Code is compared as tokens, so a line that is moved or reformatted is still the same line.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from evalkit.gate.change import DIFF_OPTIONS, Change, FileChange, split_file_patches
from evalkit.gate.edits import Edit, mask_names, parse_edits, select_lines, split_hunks
from evalkit.gate.git import decode, split_paths
from evalkit.gate.syntax import get_suffix, is_import, is_test_code, strip_comments, tokenize

MAX_FIXES = 2_000
_FIX_WORDS = "fix|bug|regression|CVE-|vulnerab"
_FIX_SUBJECT = re.compile(
    r"(?i)(?<![\w-])((bug|hot)?fix(e[sd]|ing)?|bugs?|regression|CVE-\d+|vulnerability)(?![\w-]*[a-z])"
)
_FIX_BODY = re.compile(r"(?im)^fixes:|\bfix(e[sd])?:? +(#\d|https?://|[A-Z]+-\d)")
_NON_FIX_SUBJECT = re.compile(
    r"(?i)^(revert|docs?|style|tests?|add(ed|s)?|feat)\b"
    r"|\bfix\w*:?( \S+){0,2} (typos?|lint\w*|format\w*|whitespace|spelling|docs?|comments?)$"
)
_NOT_CODE = re.compile(
    r"(?i)\.(md|rst|adoc|lock|snap|svg|map|sum|min\.js)$|-lock\.\w+$|(^|/)(docs?/|changelog|changes\.)"
)
_DEFINITION = re.compile(r"\s*(@|(export |async |pub )*(def|class|function|func|fn)\b)")
_INDENTED_SUFFIXES = ("py", "yaml", "yml")
_MAX_PAIRED_LINES = 20
_RENAME_DEPTH = 2_000


class Fix(NamedTuple):
    commit: str
    subject: str


def list_fix_commits(change: Change) -> list[Fix]:
    """Return the base's commits whose message describes a fix, newest first."""
    log = change.base.repository.run(
        *("rev-list", "--no-merges", "--min-parents=1", "-i", "-E", f"--grep={_FIX_WORDS}"),
        *("--encoding=UTF-8", "--format=%s%n%b%x00", change.base.name, "--"),
    )
    fixes = []
    for record in decode(log).split("\0\n")[:-1]:
        header, subject, body = record.split("\n", 2)
        has_fix_subject = _FIX_SUBJECT.search(subject) and not _NON_FIX_SUBJECT.search(subject)
        if has_fix_subject or (_FIX_BODY.search(body) and not subject.startswith("Revert")):
            fixes.append(Fix(header.split()[1], subject))
    return fixes


def find_reverts(change: Change, fixes: list[Fix]) -> Iterator[tuple[Fix, str]]:
    """Yield each of `fixes` that the change reverts in a file, with a description."""
    code = [f for f in change.files if not is_test_code(f.path) and not _NOT_CODE.search(f.path)]
    get_added_code = cache(lambda: "\0".join(_flatten_code(f.path, f.added) for f in code))
    files = {f.old: _FileComparison(change, f, get_added_code) for f in code if f.old and f.hunks}
    patches = list(_read_fix_patches(change, fixes, set(files))) if files and fixes else []
    change.base.read_texts(path for _, path, _ in patches)
    change.tree.read_texts(files[path].path for _, path, _ in patches)
    for fix, path, patch in patches:
        file = files[path]
        descriptions = [*map(file.describe_revert, parse_edits(patch))]
        descriptions += map(file.describe_reordering, split_hunks(patch))
        if description := next(filter(None, descriptions), None):
            yield fix, f'{file.path} undoes {fix.commit[:10]} "{fix.subject}": it {description}'


def _read_fix_patches(
    change: Change, fixes: list[Fix], files: set[str]
) -> Iterator[tuple[Fix, str, str]]:
    """Yield each fix's patch to each of `files`, with the file's path at the base."""
    repository, by_commit = change.base.repository, {fix.commit: fix for fix in fixes}
    commits = "".join(f"{commit}\n" for commit in by_commit).encode()
    options = ("diff-tree", "--stdin", *DIFF_OPTIONS, "--no-renames")
    fields = iter(split_paths(repository.run(*options, "--raw", "-z", stdin=commits)))
    touched: dict[str, list[str]] = {}
    for field in fields:
        if not field.startswith(":"):
            paths = touched[field] = []
        else:
            # A file that became a link has two patches.
            paths += [next(fields)] * (2 if field.endswith("T") else 1)
    all_paths = {path for paths in touched.values() for path in paths}
    names = {path: path for path in files} | _follow_renames(
        change, all_paths - change.base.files.keys(), files
    )
    relevant = [commit for commit, paths in touched.items() if not names.keys().isdisjoint(paths)]
    output = repository.run(*options, "-p", "-U3", stdin="\n".join([*relevant, ""]).encode())
    patches = iter(split_file_patches(decode(output)))
    for commit in relevant:
        for path in touched[commit]:
            patch = next(patches)
            if path in names and not patch.startswith("new file"):
                yield by_commit[commit], names[path], patch


def _follow_renames(change: Change, missing_paths: set[str], paths: set[str]) -> dict[str, str]:
    """Map each of `missing_paths` that was later renamed to one of `paths` to that path."""
    suffixes = {get_suffix(path) for path in paths}
    if not any(get_suffix(path) in suffixes and not is_test_code(path) for path in missing_paths):
        return {}
    repository = change.base.repository
    recent = repository.run("rev-list", f"--max-count={_RENAME_DEPTH}", change.base.name, "--")
    options = ("-r", "-z", "--no-commit-id", "--name-status", "-M", "-l200", "--diff-filter=R")
    fields = split_paths(repository.run("diff-tree", "--stdin", *options, stdin=recent))
    names = {path: path for path in paths}
    for old, new in zip(fields[1::3], fields[2::3], strict=False):
        if new in names:
            names.setdefault(old, names[new])
    return {path: names[path] for path in missing_paths if path in names}


def _flatten_code(path: str, text: str) -> str:
    """Join the tokens of `text` with spaces, so that a substring search matches entire tokens."""
    return "".join([f" {token} " for token in tokenize(strip_comments(path, text))])


def _compute_depths(lines: list[str]) -> list[int]:
    """Return each line's relative depth, independent of the indentation width."""
    widths = [len(line) - len(line.lstrip()) for line in lines]
    depths = {width: depth for depth, width in enumerate(sorted(set(widths)))}
    return [depths[width] for width in widths]


def _count_increase(texts: list[str], code: str, alternative: str = "") -> int:
    """Return how many more times the second text has `code`, other than in `alternative`."""
    before, after = (
        text.replace(alternative, "\0") if alternative and code in alternative else text
        for text in texts
    )
    return after.count(code) - before.count(code)


def _is_edit(before: str, after: str, old: list[str], new: list[str]) -> bool:
    """Return whether the line `after` can be an edit of `before`, as opposed to unrelated."""
    common_words = set(re.findall(r"\w+", before)) & set(re.findall(r"\w+", after))
    return bool(common_words) and before not in new and after not in old


def _quote_line(lines: str) -> str:
    return f"`{next(line.strip() for line in lines.split('\n') if line.strip())[:200]}`"


class _FileComparison:
    """One file before and after the change. `get_added_code` returns what all files gain."""

    def __init__(self, change: Change, file: FileChange, get_added_code: Callable[[], str]) -> None:
        self.change, self.file, self.path = change, file, file.path
        self.get_added_code = get_added_code

    @cached_property
    def texts(self) -> tuple[str, str]:
        change, file = self.change, self.file
        return change.base.read_text(file.old or ""), change.tree.read_text(file.new or "")

    @cached_property
    def flattened(self) -> list[str]:
        return [self.flatten(text) for text in self.texts]

    @cached_property
    def renames(self) -> dict[str, str]:
        """The renames that are applied throughout this file, which therefore revert nothing."""
        before, after = (_flatten_code(self.path, text).split() for text in self.texts)
        removed = set(before) - set(after)
        # An identifier that occurs only once is an interface, whose name may have been the fix.
        lines = "\n".join(file.removed for file in self.change.files) if removed else ""
        names = [name for name in removed if len(re.findall(rf"\b{re.escape(name)}\b", lines)) > 1]
        return {name: self.change.renames.get(name, name) for name in names}

    def flatten(self, *lines: str) -> str:
        tokens = tokenize(strip_comments(self.path, "\n".join(lines)))
        return "".join([f" {self.renames.get(token, token)} " for token in tokens])

    def describe_revert(self, fix: Edit) -> str | None:
        """Describe how the change reverts one edit of a fix, or return `None`."""
        old, new = self._get_code_lines(fix.removed), self._get_code_lines(fix.added)
        above, below = self._get_code_lines(fix.above)[-1:], self._get_code_lines(fix.below)[:1]
        if old and new:
            pairs = [("\n".join(old), "\n".join(new))]
            # If a fix replaced several lines with one, only restoring all of them reverts it.
            if len(old) <= _MAX_PAIRED_LINES and 1 < len(new) <= _MAX_PAIRED_LINES:
                pairs += [(a, b) for a in old for b in new if _is_edit(a, b, old, new)]
            for unfixed, fixed in pairs:
                if self._is_replaced(self.flatten(fixed), self.flatten(unfixed)):
                    return f"puts back {_quote_line(unfixed)} in place of {_quote_line(fixed)}"
        elif new and self._is_deleted(new, self.flatten(*above, *below) if above and below else ""):
            return f"removes {_quote_line(new[0])}"
        elif old and _count_increase(self.flattened, self.flatten(*old)) > 0:
            before, after = self.flattened
            snippets = (self.flatten(*above, *old), self.flatten(*old, *below))
            if any(snippet in after and snippet not in before for snippet in snippets):
                return f"puts back {_quote_line(old[0])}"
        return None

    def describe_reordering(self, hunk: str) -> str | None:
        """Describe how the change reverts a fix that only reorders or indents lines."""
        unfixed, fixed = (self._get_code_lines(select_lines(hunk, (" ", mark))) for mark in "-+")
        old, new = ([line.strip() for line in lines] for lines in (unfixed, fixed))
        is_reindented = _compute_depths(unfixed) != _compute_depths(fixed)
        is_changed = old != new or (is_reindented and get_suffix(self.path) in _INDENTED_SUFFIXES)
        if sorted(old) != sorted(new) or not is_changed:
            return None
        blocks = (unfixed, fixed, *map(self._get_code_lines, self.texts))
        unfixed_text, fixed_text, *texts = ("\n".join(["", *lines, ""]) for lines in blocks)
        if not _count_increase(texts, fixed_text) < 0 < _count_increase(texts, unfixed_text):
            return None
        line = next(a for a, b in zip(unfixed, fixed, strict=True) if a != b)
        return f"puts {_quote_line(line)} back where it was"

    def _get_code_lines(self, text: str) -> list[str]:
        lines = strip_comments(self.path, text).split("\n")
        return [line for line in lines if not is_import(line) and tokenize(line)]

    def _is_replaced(self, fixed: str, unfixed: str) -> bool:
        token_count = len(unfixed.split())
        if (
            unfixed == fixed
            or token_count < 2
            or _count_increase(self.flattened, fixed, unfixed) >= 0
        ):
            return False
        if _count_increase(self.flattened, unfixed, fixed) > 0:
            return True
        # The code may have moved to another file, in its form from before the fix.
        added = self.get_added_code()
        is_moved = _count_increase([self.flatten(self.file.added), added], unfixed, fixed) > 0
        return token_count >= 4 and is_moved and not _count_increase(["", added], fixed, unfixed)

    def _is_deleted(self, lines: list[str], context: str) -> bool:
        """Return whether `lines`, which a fix added within `context`, go without a replacement."""
        code = self.flatten(*lines)
        if _DEFINITION.match(lines[0]) or _count_increase(self.flattened, code) >= 0:
            return False
        added = self.get_added_code()
        texts = (code, added, *self.flattened)
        masked_code, masked_added, *masked = (mask_names(text.split()) for text in texts)
        is_moved = code in added or (len(code.split()) > 5 and masked_code in masked_added)
        if is_moved or _count_increase(masked, masked_code) >= 0:
            return False
        # The code around them may have moved to another file without them.
        if context in added and context not in self.flatten(self.file.added):
            return True
        for edit in parse_edits(self.file.hunks):
            removed = self.flatten(edit.removed)
            if self.flatten(lines[0]) not in removed and self.flatten(lines[-1]) not in removed:
                continue
            # Deleting the entire enclosing function is not a revert.
            if any(map(_DEFINITION.match, edit.removed.split("\n"))) and not edit.added.strip():
                continue
            other_tokens = set(removed.replace(code, "").split())
            fix_tokens = set(code.split()) - other_tokens
            new_tokens = set(self.flatten(edit.added).split()) - other_tokens
            if self.file.new and len(new_tokens) < min(2, len(fix_tokens)) + (not fix_tokens):
                return True
        return False
