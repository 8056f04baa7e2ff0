"""A directory as an environment: its temporary copies, and its files as JSON data.

A directory is a dict by file name, and a file is a string. A file that is not plain UTF-8 text
starts with a header, such as `<file:executable>`, `<file:binary>` or `<file:symlink>`.
"""

import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from types import NoneType

from pathspec import GitIgnoreSpec

from evalkit._utils.errors import ConfigError
from evalkit._utils.redaction import parse_dotenv
from evalkit._utils.validation import format_short_repr, parse_names
from evalkit.core.scope import get_secrets
from evalkit.environments.snapshots import MAX_STATE_BYTES
from evalkit.fingerprints.digest import digest_text

type FileTree = dict[str, str | FileTree]

# The state is stored, so the credentials in these files are secrets. Templates have none.
_DOTENV_NAME = re.compile(r"\.env(?:\.(?!example|sample|template).*)?")

DEFAULT_EXCLUDES = (".git", ".evalkit/", "__pycache__/", ".*_cache/", ".hypothesis/")

_HEADER = re.compile(r"<file:([a-z,]+)>")


class DirectorySource:
    """The factory of `Environment.from_directory`. Its context manager gives the copy's path."""

    def __init__(self, path: object, exclude: str | Iterable[str]) -> None:
        if not isinstance(path, (str, os.PathLike)) or not Path(path).is_dir():
            raise ConfigError(
                f"from_directory needs the path of a directory, not {format_short_repr(path)}. "
                "Path(__file__).parent / NAME works from any working directory."
            )
        self.path = Path(path).resolve()
        self.patterns = (*DEFAULT_EXCLUDES, *(parse_names("exclude", exclude) if exclude else ()))
        try:
            self._excluded = GitIgnoreSpec.from_lines(self.patterns)
        except ValueError as error:
            raise ConfigError(f"exclude takes .gitignore patterns: {error}") from None

    def __fingerprint__(self) -> object:
        content = json.dumps(self.read_files(self.path))
        return (self.patterns[len(DEFAULT_EXCLUDES) :], digest_text(content))

    @contextmanager
    def __call__(self) -> Iterator[Path]:
        with create_temporary_directory() as parent:
            destination = parent / (self.path.name or "root")
            shutil.copytree(self.path, destination, symlinks=True, ignore=_list_uncopied_names)
            for directory, _, names in destination.walk():
                for link in filter(Path.is_symlink, (directory / name for name in names)):
                    # A link to the original's absolute path would let a trial write to it.
                    target = _read_link(self.path / link.relative_to(destination), self.path)
                    if target != str(link.readlink()):
                        link.unlink()
                        link.symlink_to(target)
            yield destination

    def read_files(self, root: Path) -> FileTree:
        """Return the files under `root`, without following a symbolic link."""
        byte_count = 0

        def read_tree(directory: Path, prefix: str) -> FileTree:
            nonlocal byte_count
            tree: FileTree = {}
            for path in sorted(directory.iterdir(), key=str):
                status = path.lstat()
                is_directory = stat.S_ISDIR(status.st_mode)
                relative_path = f"{prefix}{path.name}{'/' * is_directory}"
                if self._excluded.match_file(relative_path):
                    continue
                byte_count += len(relative_path) + (0 if is_directory else status.st_size)
                if byte_count > MAX_STATE_BYTES:
                    raise ConfigError(
                        f"The files pass the limit of {MAX_STATE_BYTES:,} bytes at "
                        f"{relative_path}. Omit what no check needs with exclude=."
                    )
                tree[path.name] = (
                    read_tree(path, relative_path)
                    if is_directory
                    else _encode_file(path, status.st_mode, root)
                )
                if _DOTENV_NAME.fullmatch(path.name) and isinstance(text := tree[path.name], str):
                    get_secrets().add_variables(parse_dotenv(text.removeprefix("\ufeff")))
            return tree

        return read_tree(root, "") if root.is_dir(follow_symlinks=False) else {}


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with TemporaryDirectory(prefix="evalkit-", ignore_cleanup_errors=True) as name:
        yield Path(name).resolve()


def _list_uncopied_names(directory: str, names: list[str]) -> list[str]:
    """Skip sockets and pipes, the store, and a `.git` that refers to a repository elsewhere."""

    def is_copied(path: Path) -> bool:
        if path.is_dir(follow_symlinks=False):
            return path.name not in (".evalkit", "__pycache__")
        return path.name != ".git" and (path.is_symlink() or path.is_file())

    return [name for name in names if not is_copied(Path(directory, name))]


def _read_link(link: Path, root: Path) -> str:
    """Return the link's target. An absolute one within `root` is made relative."""
    target = link.readlink()
    is_internal = target.is_absolute() and target.is_relative_to(root)
    return os.path.relpath(target, link.parent) if is_internal else str(target)


def _encode_file(path: Path, mode: int, root: Path) -> str:
    if stat.S_ISLNK(mode):
        return f"<file:symlink>{_read_link(path, root)}"
    if not stat.S_ISREG(mode):  # Reading a pipe would block.
        return "<file:special>"
    content, flags = path.read_bytes(), ["executable"] if mode & stat.S_IXUSR else []
    try:
        text = content.decode()
    except UnicodeDecodeError:
        # Unlike base64, Latin-1 leaves an ASCII secret as it is, so that it is redacted.
        text, flags = content.decode("latin-1"), ["binary", *flags]
    if flags or _HEADER.match(text):
        return f"<file:{','.join(flags) or 'text'}>{text}"
    return text


def parse_file(value: str) -> tuple[list[str], str]:
    """Return the flags in the header of a file's state, and its content."""
    header = _HEADER.match(value)
    return (header[1].split(","), value[header.end() :]) if header else ([], value)


def is_file_tree(state: object) -> bool:
    """Return whether `state` has the form of a directory, with names that stay inside it."""
    return isinstance(state, dict) and all(
        name not in ("", ".", "..")
        and not {"/", "\0"}.intersection(name)
        and (isinstance(value, str) or is_file_tree(value))
        for name, value in state.items()
    )


def write_files(tree: FileTree, directory: Path) -> None:
    """Create `directory`, which must not exist, with the files of `tree`."""
    directory.mkdir()
    for name, value in tree.items():
        path = directory / name
        if isinstance(value, dict):
            write_files(value, path)
            continue
        flags, content = parse_file(value)
        if "symlink" in flags:
            path.symlink_to(content)
        elif "special" not in flags:
            with path.open("xb") as file:
                file.write(content.encode("latin-1" if "binary" in flags else "utf-8", "replace"))
            if "executable" in flags:
                path.chmod(0o755)


def restore_files(before: FileTree, after: FileTree, patterns: Iterable[str]) -> FileTree:
    """Return `after`, with each path that matches a glob pattern as it is in `before`."""
    globs = list(patterns)

    def restore_tree(original: FileTree, final: FileTree, prefix: PurePosixPath) -> FileTree:
        tree: FileTree = {}
        for name in original | final:
            path, old, new = prefix / name, original.get(name), final.get(name)
            if str(path) in globs or any(map(path.full_match, globs)):
                new = old
            elif isinstance(new, dict):
                new = restore_tree(old if isinstance(old, dict) else {}, new, path)
            elif isinstance(old, dict):  # The directory was deleted, or replaced by a file.
                new = restore_tree(old, {}, path) or new
            if new is not None:
                tree[name] = new
        return tree

    return restore_tree(before, after, PurePosixPath())


def parse_relative_path(parameter: str, value: object) -> str:
    """Return a normalized path within a directory, or raise `ConfigError`."""
    path = PurePosixPath(value) if isinstance(value, (str, os.PathLike)) else PurePosixPath()
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ConfigError(
            f"{parameter} takes paths within the environment's directory, such as 'tests', not "
            f"{format_short_repr(value)}."
        )
    return str(path)


def parse_file_edits(files: object) -> dict[str, str | None]:
    """Return the argument of a `files` parameter, or raise `ConfigError`."""
    if not isinstance(files, Mapping) or not all(
        isinstance(v, (str, NoneType)) for v in files.values()
    ):
        raise ConfigError(f"files must map paths to text or None, not {format_short_repr(files)}.")
    return {parse_relative_path("files", path): text for path, text in files.items()}


def edit_files(directory: Path, files: Mapping[str, str | None]) -> None:
    """Write each text to its path under `directory`, and delete each path that maps to `None`."""
    for name, text in files.items():
        path = directory / name
        if not path.resolve().is_relative_to(directory):
            raise ConfigError(f"files= names {name!r}, which is a link out of the directory.")
        if text is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="")
        elif path.is_dir(follow_symlinks=False):
            shutil.rmtree(path)
        else:
            path.unlink()
