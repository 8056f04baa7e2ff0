"""Read-only access to a git repository. New objects are written to a scratch directory."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr

_SUBMODULE_MODE = "160000"

# A git hook runs with these set, and they would point every later command at the user's index.
_REPOSITORY_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_PREFIX",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
)
_SETTINGS = (
    # Each of these would write to the repository, or let git assume that a file is unchanged.
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "core.sparseCheckout=false",
    "core.ignoreStat=false",
    f"core.hooksPath={os.devnull}",
    "core.safecrlf=false",
    # Scratch objects live for one run.
    "core.compression=0",
    "core.looseCompression=0",
    "core.fsync=none",
    "core.bigFileThreshold=8m",
    "diff.suppressBlankEmpty=false",
)


def get_ambient_environment() -> dict[str, str]:
    """Return `os.environ` without the variables that bind git to one repository."""
    return {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}


def run_git(
    directory: Path,
    *args: str,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    check: bool = True,
) -> bytes:
    """Return git's standard output. With `check`, a non-zero exit raises `ConfigError`."""
    settings = [part for setting in _SETTINGS for part in ("-c", setting)]
    overrides = {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_OPTIONAL_LOCKS": "0", "GIT_FLUSH": "0"}
    try:
        process = subprocess.run(
            ["git", "-C", str(directory), *settings, *args],
            input=stdin,
            env={**get_ambient_environment(), **overrides, **(env or {})},
            capture_output=True,
            check=False,
        )
    except FileNotFoundError as error:
        raise ConfigError("The gate needs git. Install it, and put it on the PATH.") from error
    if process.returncode and check:
        message = process.stderr.decode(errors="replace").strip()
        raise ConfigError(f"git failed in {directory}: {message}")
    return process.stdout


def split_paths(output: bytes) -> list[str]:
    """Split the output of a git command that was run with `-z`."""
    return os.fsdecode(output).split("\0")[:-1]


def join_paths(paths: Iterable[str]) -> bytes:
    """Encode the input of a git command that is run with `-z`."""
    return os.fsencode("".join(f"{path}\0" for path in paths))


def decode(content: bytes) -> str:
    return content.decode("utf-8-sig", errors="replace")


@frozen
class Repository:
    """A user's repository. `prefix` is the working directory relative to `root`, such as `app/`."""

    root: Path
    prefix: str
    git_dir: Path
    hash_name: str
    scratch: Path

    @classmethod
    def open(cls, directory: Path, scratch: Path) -> Repository:
        options = ("--show-toplevel", "--show-prefix", "--git-common-dir", "--show-object-format")
        try:
            output = run_git(directory, "rev-parse", *options)
        except ConfigError as error:
            raise ConfigError(
                f"Run the gate in the work tree of a git repository. {error}"
            ) from None
        root, prefix, git_dir, hash_name = os.fsdecode(output).split("\n")[:4]
        repository = cls(Path(root), prefix, (directory / git_dir).resolve(), hash_name, scratch)
        (repository.objects / "info").mkdir(parents=True)
        (repository.objects / "info/alternates").write_bytes(bytes(repository.git_dir / "objects"))
        return repository

    @property
    def objects(self) -> Path:
        return self.scratch / "objects"

    def run(
        self, *args: str, stdin: bytes = b"", index: Path | None = None, check: bool = True
    ) -> bytes:
        """Run git. A command that writes an index must be passed a scratch `index`."""
        env = {"GIT_OBJECT_DIRECTORY": str(self.objects)}
        if index:
            env["GIT_INDEX_FILE"] = str(index)
        return run_git(self.root, *args, stdin=stdin, env=env, check=check)

    def resolve_commit(self, ref: str) -> str | None:
        """Return the full commit id of `ref`, or `None` if it names no commit."""
        options = ("--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
        return self.run("rev-parse", *options, check=False).decode().strip() or None

    def find_merge_base(self, ref: str) -> str:
        if (commit := self.resolve_commit(ref)) is None:
            refs = self.run("for-each-ref", "--count=10", "--format=%(refname:short)")
            ref_names = ", ".join(decode(refs).split()) or "no commit yet"
            raise ConfigError(
                f"The base {format_short_repr(ref)} is not a branch, tag or commit here. "
                f"Fetch it, or name another. The repository has {ref_names}."
            )
        if merge_base := self.run("merge-base", commit, "HEAD", check=False).decode().strip():
            return merge_base
        raise ConfigError(
            f"HEAD and {format_short_repr(ref)} share no commit. In a shallow clone, run "
            "`git fetch --unshallow` first."
        )

    def read_blobs(self, ids: Iterable[str], *, max_bytes: int | None = None) -> dict[str, bytes]:
        """Read blobs by id with one git process, omitting those larger than `max_bytes`."""
        blob_ids = list(dict.fromkeys(ids))
        if blob_ids and max_bytes:
            request = "\n".join(blob_ids).encode()
            sizes = self.run("cat-file", "--batch-check=%(objectsize)", stdin=request).split()
            blob_ids = [
                i for i, size in zip(blob_ids, sizes, strict=True) if int(size) <= max_bytes
            ]
        if not blob_ids:
            return {}
        output = self.run("cat-file", "--batch", stdin="\n".join(blob_ids).encode())
        contents, offset = {}, 0
        for blob in blob_ids:
            start = output.index(b"\n", offset) + 1
            header = output[offset:start].split()
            if header[-1] == b"missing":
                raise ConfigError(f"The repository lacks the object {blob}. Run `git fsck`.")
            offset = start + int(header[-1]) + 1
            contents[blob] = output[start : offset - 1]
        return contents


class Tree:
    """The files of a commit, or of a snapshot of the work tree."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.repository = repository
        self.name = name
        self.files: dict[str, str] = {}
        self.submodules: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        for entry in split_paths(repository.run("ls-tree", "-rz", "--full-tree", name)):
            metadata, _, path = entry.partition("\t")
            mode, _, object_id = metadata.split()
            (self.submodules if mode == _SUBMODULE_MODE else self.files)[path] = object_id

    def read_texts(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the text of each of `paths` that exists."""
        existing_paths = [path for path in paths if path in self.files]
        uncached_paths = [path for path in existing_paths if path not in self._texts]
        blobs = self.repository.read_blobs(self.files[path] for path in uncached_paths)
        self._texts.update({path: decode(blobs[self.files[path]]) for path in uncached_paths})
        return {path: self._texts[path] for path in existing_paths}

    def read_text(self, path: str) -> str:
        """Return the text of `path`, or an empty string if it does not exist."""
        return self.read_texts([path]).get(path, "")
