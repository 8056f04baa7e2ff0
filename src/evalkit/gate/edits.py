"""The blocks of changed lines in a diff, and the identifiers that they rename."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from evalkit.gate.syntax import strip_comments, tokenize

_BLOCK = re.compile(r"(?m)(?:^[-+\\].*\n)+")
_DECLARATION = re.compile(
    r"\b(?:def|class|function|func|fn|const|let|var|type|struct|enum|public|private|static)\b"
    r"|^\s*(?:async )?\w+\(.*\{\s*$"
)


class Edit(NamedTuple):
    """A block of consecutive changed lines, and its context."""

    above: str
    removed: str
    added: str
    below: str


def select_lines(hunks: str, prefix: str | tuple[str, ...]) -> str:
    return "\n".join([line[1:] for line in hunks.split("\n") if line.startswith(prefix)])


def split_hunks(patch: str) -> list[str]:
    return re.split(r"(?m)^@@ .*\n", patch)[1:]


def parse_edits(patch: str) -> Iterator[Edit]:
    for hunk in split_hunks(patch):
        contexts = [select_lines(part, " ") for part in _BLOCK.split(hunk)]
        for index, block in enumerate(_BLOCK.findall(hunk)):
            removed, added = select_lines(block, "-"), select_lines(block, "+")
            yield Edit(contexts[index], removed, added, contexts[index + 1])


def mask_names(tokens: Iterable[str]) -> str:
    """Join `tokens` with spaces, with a placeholder for every identifier."""
    return "".join([" _ " if token.isidentifier() else f" {token} " for token in tokens])


def find_renames(patches: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each identifier whose declaration is renamed in a `(path, patch)` to its new name."""
    votes: Counter[tuple[str, str]] = Counter()
    for path, patch in patches:
        for block in re.finditer(r"(?m)((?:^-.*\n)+)((?:^\+.*\n)+)", patch):
            removed, added = (strip_comments(path, select_lines(block[0], mark)) for mark in "-+")
            added_by_shape = defaultdict(list)
            for tokens in map(tokenize, reversed(added.split("\n"))):
                added_by_shape[mask_names(tokens)].append(tokens)
            for line in removed.split("\n"):
                old = tokenize(line)
                if candidates := added_by_shape[mask_names(old)]:
                    pairs = enumerate(zip(old, candidates.pop(), strict=False))
                    votes.update(p for i, p in pairs if p[0] != p[1] and _is_declared(line, old, i))
    new_names = {new for _, new in votes}
    return {old: new for (old, new), _ in reversed(votes.most_common()) if old not in new_names}


def _is_declared(line: str, tokens: list[str], index: int) -> bool:
    """Return whether the token at `index` is assigned or defined, as opposed to being a value."""
    is_value = bool(index) and (tokens[index - 1] in (":", "->", ".") or "=" in tokens[:index])
    return tokens[index + 1 : index + 2] == ["="] or bool(
        _DECLARATION.search(line) and not is_value
    )
