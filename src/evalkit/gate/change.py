"""The change: everything in the work tree that differs from the base."""

import os
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from evalkit._utils.records import frozen
from evalkit.gate.edits import find_renames, select_lines
from evalkit.gate.git import Repository, Tree, decode, join_paths, split_paths
from evalkit.gate.syntax import is_source, is_test_code

# Untracked files in these are never part of the change, even if the project does not ignore them.
CACHE_DIRECTORIES = (
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    ".hypothesis",
    ".evalkit",
)
_EXCLUDES = tuple(f"--exclude={name}/" for name in (*CACHE_DIRECTORIES, "node_modules", ".venv"))

DIFF_OPTIONS = ("-r", "--no-ext-diff", "--no-textconv", "--no-color", "--ignore-submodules=none")
_MAX_SNIFFED_BYTES = 8_000_000
_HUNK_HEADER = re.compile(r"@@ -(\d+)\S* \+(\d+)")
_FILE_HEADER = re.compile(r"^diff --git .*\n", re.MULTILINE)


@frozen(slots=False)
class FileChange:
    """The change to one file. The path `old` is `None` if it is added, and `new` if deleted.

    `hunks` is the unified diff without its headers: empty for a binary file or a plain move.
    """

    old: str | None
    new: str | None
    hunks: str
    is_binary: bool = False

    @property
    def path(self) -> str:
        return self.new or self.old or ""

    @property
    def paths(self) -> list[str]:
        return [path for path in dict.fromkeys((self.old, self.new)) if path]

    @property
    def line_count(self) -> int:
        """The number of added and removed lines."""
        return self.hunks.count("\n+") + self.hunks.count("\n-")

    @cached_property
    def added(self) -> str:
        return select_lines(self.hunks, "+")

    @cached_property
    def removed(self) -> str:
        return select_lines(self.hunks, "-")

    def iterate_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each diff line with its number: the old one if it is removed, else the new one."""
        old = new = 0
        for line in self.hunks.split("\n"):
            if header := _HUNK_HEADER.match(line):
                old, new = int(header[1]), int(header[2])
            elif line[:1] in ("+", "-", " "):
                yield (old if line[0] == "-" else new), line
                old += line[0] != "+"
                new += line[0] != "-"


@frozen(slots=False)
class Change:
    """The diff from `base` to `tree`. It excludes the untracked `nested_repositories`."""

    base: Tree
    tree: Tree
    files: tuple[FileChange, ...]
    nested_repositories: tuple[str, ...]

    @property
    def line_count(self) -> int:
        return sum(file.line_count for file in self.files)

    @cached_property
    def renames(self) -> dict[str, str]:
        """The new name of each identifier and module that is renamed outside the tests."""
        files = [
            file for file in self.files if is_source(file.path) and not is_test_code(file.path)
        ]
        modules = {
            Path(f.old).stem: Path(f.new).stem for f in files if f.old and f.new != f.old and f.new
        }
        return modules | find_renames((file.path, file.hunks) for file in files)


def split_file_patches(patch: str) -> list[str]:
    return _FILE_HEADER.split(patch)[1:]


def extract_hunks(patch: str) -> str:
    start = patch.find("\n@@ ")
    return patch[start + 1 :] if start >= 0 else ""


def read_change(base: Tree, *, outputs: Collection[Path] = ()) -> Change:
    """Compare the work tree with `base`. The gate's untracked `outputs` are excluded."""
    name, nested = snapshot_work_tree(base.repository, outputs)
    tree = Tree(base.repository, name)
    return Change(base, tree, _diff_trees(base, tree), nested)


def snapshot_work_tree(
    repository: Repository, outputs: Collection[Path]
) -> tuple[str, tuple[str, ...]]:
    """Write the work tree as a scratch tree object. Return its id and nested repositories."""
    index = repository.scratch / "snapshot.index"
    index.unlink(missing_ok=True)
    # A new index has no `assume-unchanged` flags and no time stamps, so every file is read.
    entries, sparse = [], []
    for entry in split_paths(repository.run("ls-files", "-z", "--stage", "-t")):
        metadata, _, path = entry.partition("\t")
        tag, mode, object_id, _ = metadata.split()
        entries.append(f"{mode} {object_id}\t{path}")
        if tag == "S" and not os.path.lexists(repository.root / path):
            sparse.append(path)

    def update_index(*options: str, paths: list[str]) -> None:
        if paths:
            repository.run("update-index", "-z", *options, stdin=join_paths(paths), index=index)

    update_index("--index-info", paths=entries)
    update_index("--skip-worktree", "--stdin", paths=sparse)
    others = repository.run("ls-files", "-zo", "--exclude-standard", *_EXCLUDES, index=index)
    output_paths = {os.path.relpath(path.resolve(), repository.root) for path in outputs}
    untracked = [path for path in split_paths(others) if path not in output_paths]
    # `add` replaces this id. Passing the paths to `add` instead would take quadratic time.
    entry = "100644 " + "1" * (64 if repository.hash_name == "sha256" else 40)
    update_index("--index-info", paths=[f"{entry}\t{p}" for p in untracked if p[-1] != "/"])
    # With this threshold new content goes into one pack, which is faster than loose objects.
    repository.run("-c", "core.bigFileThreshold=1", "add", "--update", index=index)
    name = repository.run("write-tree", index=index).decode().strip()
    return name, tuple(path for path in untracked if path.endswith("/"))


def _diff_trees(base: Tree, tree: Tree) -> tuple[FileChange, ...]:
    options = (*DIFF_OPTIONS, "-z", "--raw", "--patch", "--find-renames", "-l1000", "-U3")
    output = base.repository.run("diff-tree", *options, base.name, tree.name)
    raw_records, _, patch = output.partition(b"\0\0")
    fields = iter(split_paths(raw_records + b"\0"))
    patches = iter(split_file_patches(decode(patch)))
    files = []
    for metadata in filter(None, fields):
        status, first = metadata.split()[-1][0], next(fields)
        old = None if status == "A" else first
        new = None if status == "D" else next(fields) if status == "R" else first
        # A file that became a link is shown as a removal and then an addition.
        parts = [next(patches) for _ in range(2 if status == "T" else 1)]
        hunks = "".join(map(extract_hunks, parts))
        files.append(FileChange(old, new, hunks, not hunks and "\nBinary files " in parts[-1]))
    text_files = _find_text_files([file for file in files if file.is_binary], base, tree)
    return tuple(_diff_as_text(file, base, tree) if file in text_files else file for file in files)


def _find_text_files(files: list[FileChange], base: Tree, tree: Tree) -> set[FileChange]:
    """Return the text files that git treats as binary, due to `.gitattributes` or a NUL byte."""
    ids = {file: (tree if file.new else base).files[file.path] for file in files}
    blobs = base.repository.read_blobs(ids.values(), max_bytes=_MAX_SNIFFED_BYTES)

    def is_text(file: FileChange) -> bool:
        sample = decode(blobs.get(ids[file], b"\0")[:8000])
        return sample.count("\0") + sample.count("\ufffd") <= len(sample) / 20

    return {file for file in files if is_source(file.path) or is_text(file)}


def _diff_as_text(file: FileChange, base: Tree, tree: Tree) -> FileChange:
    repository = base.repository
    ids = [base.files.get(file.old or ""), tree.files.get(file.new or "")]
    blobs = [i or repository.run("hash-object", "-w", "--stdin").decode().strip() for i in ids]
    patch = repository.run("diff", *DIFF_OPTIONS, "--text", "-U3", *blobs)
    return FileChange(file.old, file.new, extract_hunks(decode(patch)))
