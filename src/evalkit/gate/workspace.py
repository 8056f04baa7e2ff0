"""Private copies of the base and of the change, in which commands run.

A copy contains what a pull request would contain. So a command cannot alter the user's files, and a
file that is hidden from the diff cannot help it to pass.
"""

import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs

from evalkit._utils.process import CommandResult, run_command
from evalkit._utils.records import frozen
from evalkit.gate.change import CACHE_DIRECTORIES
from evalkit.gate.git import (
    Repository,
    Tree,
    get_ambient_environment,
    join_paths,
    run_git,
    split_paths,
)
lazy from evalkit.gate.check_edits import has_install_command
lazy from evalkit.gate.settings import Settings

# Build outputs are not shared: the copy's own build must produce them.
_UNSHARED_NAMES = frozenset(
    {*CACHE_DIRECTORIES, "build", "dist", "target", "out", ".tox", ".nox", ".next"}
)
_MAX_COPIED_FILES = 1_000
_MAX_COPIED_BYTES = 20_000_000
_INJECTED_DIRECTORY = Path(__file__).with_name("injected")


@frozen
class Workspace:
    """A copy of a tree at `root`. Commands run in `directory`, the project within it."""

    root: Path
    directory: Path
    work_tree: Path
    env: Mapping[str, str]
    tree: Tree

    @classmethod
    def create(cls, tree: Tree, *, base: Tree, settings: Settings, head: str) -> Workspace:
        repository, project = tree.repository, settings.project
        parent = Path(tempfile.mkdtemp(dir=repository.scratch))
        root = parent / "copy" / repository.root.name
        root.mkdir(parents=True)
        _init_git(repository, root, head)
        _check_out(tree, root, root / ".git/index")
        shared_paths = _find_shared_paths(base, parent / "rules", root / ".git")
        # Through a link, an install would point the user's environment at this temporary copy.
        has_install = bool(shared_paths) and has_install_command(base, settings)
        for path in shared_paths:
            _share_path(repository.root / path, root / path, has_install=has_install)
        (root / project).mkdir(parents=True, exist_ok=True)
        names = [f"{prefix}{name}" for prefix in (project, "") for name in (".venv", "venv")]
        environments = [
            (root / name).resolve() for name in names if {name, f"{name}/"} & {*shared_paths}
        ]
        env = _build_environment(repository.root, root, environments, parent / "site")
        return cls(root, root / project, repository.root, env, tree)

    def run(
        self, command: str, *, timeout: float, env: Mapping[str, str] | None = None
    ) -> CommandResult:
        """Run a command. Paths in its output are rewritten to those of the work tree."""
        env = {**self.env, **(env or {})}
        result = run_command(command, directory=self.directory, env=env, timeout=timeout)
        output = result.output.replace(str(self.root), str(self.work_tree))
        return attrs.evolve(result, output=output)

    def run_and_restore(self, command: str, *, timeout: float) -> tuple[CommandResult, set[str]]:
        """Run a command, and undo its edits of tracked files. Also return their paths."""
        ctimes = self._read_ctimes()
        result = self.run(command, timeout=timeout)
        if rewritten := {path for path, _ in ctimes - self._read_ctimes()}:
            self.restore(self.tree, rewritten)
        return result, rewritten

    def _read_ctimes(self) -> set[tuple[str, int]]:
        ctimes = set()
        for path in self.tree.files:
            with contextlib.suppress(OSError):
                ctimes.add((path, os.lstat(f"{self.root}/{path}").st_ctime_ns))
        return ctimes

    def write_texts(self, texts: Mapping[str, str]) -> None:
        """Replace existing files. A symbolic link is replaced, never followed."""
        for path, text in texts.items():
            file, mode = self.root / path, (self.root / path).lstat().st_mode
            file.unlink()
            file.write_text(text, encoding="utf-8", newline="")
            file.chmod(mode)

    def restore(self, tree: Tree, paths: Iterable[str]) -> None:
        """Restore `paths` to their content in `tree`."""
        repository = tree.repository
        index = repository.scratch / "restore.index"
        repository.run("read-tree", tree.name, index=index)
        options = ("--force", "-z", "--stdin", f"--prefix={self.root}/")
        repository.run("checkout-index", *options, stdin=join_paths(paths), index=index)


def _init_git(repository: Repository, root: Path, head: str) -> None:
    """Give the copy a repository of its own, for builds that ask git for files or a version."""
    run_git(root, "init", "--quiet", "--template=", f"--object-format={repository.hash_name}")
    git_dir = root / ".git"
    (git_dir / "objects/info/alternates").write_bytes(bytes(repository.objects))
    (git_dir / "HEAD").write_text(f"{head}\n")
    refs = repository.run("for-each-ref", "--format=%(objectname) %(refname)")
    (git_dir / "packed-refs").write_bytes(refs)
    if (repository.git_dir / "shallow").exists():
        shutil.copy(repository.git_dir / "shallow", git_dir)


def _check_out(tree: Tree, root: Path, index: Path) -> None:
    repository = tree.repository
    repository.run("read-tree", tree.name, index=index)
    repository.run("checkout-index", "--all", f"--prefix={root}/", index=index)
    for path, commit in tree.submodules.items():
        if (repository.root / path / ".git").exists():
            scratch = Path(tempfile.mkdtemp(dir=repository.scratch))
            submodule = Repository.open(repository.root / path, scratch)
            if submodule.resolve_commit(commit):
                _check_out(Tree(submodule, commit), root / path, scratch / "index")


def _find_shared_paths(base: Tree, rules_directory: Path, git_dir: Path) -> list[str]:
    """Return the untracked paths that are installed dependencies, or that the base ignores."""
    repository = base.repository
    extra = ("--exclude=node_modules/", "--exclude=.venv/")
    output = repository.run("ls-files", "-zoi", "--directory", "--exclude-standard", *extra)
    paths = [
        path
        for path in split_paths(output)
        if _UNSHARED_NAMES.isdisjoint(path.split("/")[-2:]) and not path.endswith(".pyc")
    ]
    if not paths:
        return []
    rules_directory.mkdir()
    files = [path for path in base.files if path.rpartition("/")[2] == ".gitignore"]
    for path, text in base.read_texts(files).items():
        (rules_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (rules_directory / path).write_text(text, encoding="utf-8")
    # The `./` keeps a leading colon from being read as pathspec magic.
    ignored_output = run_git(
        rules_directory,
        *("check-ignore", "--no-index", "-z", "--stdin"),
        stdin=join_paths(f"./{path}" for path in paths),
        env={"GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(rules_directory)},
        check=False,
    )
    ignored = {path[2:] for path in split_paths(ignored_output)}
    return [path for path in paths if path in ignored or _is_installed(repository.root / path)]


def _is_installed(path: Path) -> bool:
    return path.name == "node_modules" or os.path.lexists(path / "pyvenv.cfg")


def _share_path(source: Path, destination: Path, *, has_install: bool) -> None:
    # A link among the parents could redirect the write outside the copy.
    if os.path.lexists(destination) or destination.parent.resolve() != destination.parent:
        return
    if any(parent.is_file() for parent in destination.parents):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.name == "node_modules" and source.is_dir():
        _link_packages(source, destination)
    elif has_install and (source / "pyvenv.cfg").exists():
        _copy_environment(source.resolve(), destination)
    elif source.is_symlink() or _is_installed(source) or not _is_copyable(source):
        destination.symlink_to(source)
    elif source.is_dir():
        shutil.copytree(
            source, destination, symlinks=True, ignore=shutil.ignore_patterns(*CACHE_DIRECTORIES)
        )
    else:
        shutil.copy2(source, destination)


def _copy_environment(source: Path, destination: Path) -> None:
    """Copy a virtual environment, whose scripts contain its absolute path."""
    shutil.copytree(source, destination, symlinks=True)
    for script in destination.glob("bin/*"):
        if script.is_file() and not script.is_symlink():
            content = script.read_bytes()
            if b"\0" not in content:
                script.write_bytes(content.replace(bytes(source), bytes(destination)))


def _link_packages(source: Path, destination: Path) -> None:
    """Link each package, so `npm ci` removes only links and workspace links stay in the copy."""
    destination.mkdir()
    for entry in source.iterdir():
        if entry.is_symlink():
            (destination / entry.name).symlink_to(entry.readlink())
        elif entry.is_dir() and (entry.name.startswith("@") or entry.name == ".bin"):
            _link_packages(entry, destination / entry.name)
        elif entry.name not in (".cache", ".vite", ".package-lock.json"):
            (destination / entry.name).symlink_to(entry)


def _is_copyable(source: Path) -> bool:
    """Return whether `source` is small, readable, and free of sockets and pipes."""
    size = 0
    for index, path in enumerate(source.rglob("*") if source.is_dir() else [source]):
        size += path.lstat().st_size
        is_copyable = path.is_symlink() or (
            (path.is_file() or path.is_dir()) and os.access(path, os.R_OK)
        )
        if not is_copyable or index > _MAX_COPIED_FILES or size > _MAX_COPIED_BYTES:
            return False
    return True


def _build_environment(
    work_tree: Path, root: Path, environments: list[Path], site: Path
) -> dict[str, str]:
    env = get_ambient_environment()
    # With these set, a test runner behaves as the child of another runner.
    for name in ("PYTEST_CURRENT_TEST", "NODE_TEST_CONTEXT"):
        env.pop(name, None)
    _write_site(site, work_tree, root)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), env.get("PYTHONPATH")]))
    bin_paths = [str(directory / "bin") for directory in environments]
    if environments and not environments[0].is_relative_to(root):
        # Otherwise `uv run` would install this copy into the user's environment.
        env["UV_NO_SYNC"] = "1"
    evalkit_bin = str(Path(sys.executable).parent)
    if "VIRTUAL_ENV" in env:
        active = Path(env["VIRTUAL_ENV"]).resolve()
        if active.is_relative_to(work_tree):
            active = (root / active.relative_to(work_tree)).resolve()
        bin_paths = [str(active / "bin")] if active.is_relative_to(root) and active.exists() else []
        if bin_paths:
            env["VIRTUAL_ENV"] = str(active)
    elif sys.prefix != sys.base_prefix and importlib.util.find_spec("pytest"):
        bin_paths.append(evalkit_bin)
    env["PATH"] = os.pathsep.join([*bin_paths, env.get("PATH", os.defpath), evalkit_bin])
    return env


def _write_site(site: Path, work_tree: Path, root: Path) -> None:
    """Write a `PYTHONPATH` directory with the import redirect and the pytest recorder plugin."""
    dist_info = site / "evalkit_gate_recorder-1.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: evalkit-gate-recorder\nVersion: 1\n"
    )
    (dist_info / "entry_points.txt").write_text(
        "[pytest11]\nevalkit_gate = evalkit_gate_recorder\n"
    )
    (site / "evalkit_gate_recorder.py").symlink_to(_INJECTED_DIRECTORY / "pytest_recorder.py")
    calls = f"\ninstall_redirect({str(work_tree)!a}, {str(root)!a})\nrun_shadowed_sitecustomize()\n"
    (site / "sitecustomize.py").write_bytes(
        (_INJECTED_DIRECTORY / "redirect.py").read_bytes() + calls.encode()
    )
