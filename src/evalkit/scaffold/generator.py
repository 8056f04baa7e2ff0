"""`init` and `new_case`, which render the templates."""

import keyword
import re
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined

from evalkit._utils.errors import ConfigError
from evalkit._utils.redaction import Secrets, SecretVariable
from evalkit._utils.validation import format_suggestion
from evalkit.audit.lock import lock
from evalkit.audit.lockfile import LOCK_NAME
from evalkit.config import find_parent_project, read_config
from evalkit.core.ids import CaseId
from evalkit.scaffold.recorded_case import RecordedCase
from evalkit.traces.trace import Trace

type TargetKind = Literal["function", "http", "model"]

# Each kind of episode, and the grader that it takes.
EPISODES = frozendict(
    {
        "direct": "one_response",
        "multi-turn": "two_response",
        "cross-conversation": "one_response",
        "speaking-group": "one_response",
        "silent-group": "one_response",
        "workflow": "output",
        "scripted": "many_response",
        "simulated-user": "many_response",
    }
)

_TEMPLATES = Environment(
    loader=PackageLoader("evalkit.scaffold"),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


class InitResult(NamedTuple):
    """The files that were written, and those that existed and were not changed."""

    written: list[Path]
    kept: list[Path]


class NewCase(NamedTuple):
    """The file that was written, and the code that registers its case."""

    path: Path
    import_line: str
    reference: str


def init(*, target: TargetKind = "function", github: bool = False) -> InitResult:
    """Write an `evals` package, its configuration, lock and tests into the working directory.

    No file is overwritten.

    Args:
        target: The kind of agent that `evals/targets.py` is written for.
        github: Also write a GitHub workflow. If `evals` exists, only the workflow is written.

    Returns:
        The paths that were `written`, and those that existed and were `kept`.

    Raises:
        ConfigError: `evals` exists and `github` is false, or a file cannot be written.
    """
    if target not in (kinds := get_args(TargetKind.__value__)):
        raise ConfigError(
            f"There is no kind of target {target!r}. {format_suggestion(target, kinds)}"
        )
    if Path("__init__.py").exists() and (root := find_parent_project()):
        raise ConfigError(f"This is a package of the project in {root}. Run evalkit from there.")
    existing = [p for p in (Path("evals.py"), *Path("evals").rglob("*.py")) if p.exists()]
    if existing and not github:
        raise ConfigError(
            f"{existing[0]} exists, so nothing was written. Add a case with `evalkit new NAME`."
        )
    templates = {} if existing else _list_starter_templates()
    if github:
        templates[".github/workflows/evals.yml"] = "workflow.yml"
    result = InitResult([], [])
    install = "-r requirements.txt" if Path("requirements.txt").exists() else "."
    for name, template in templates.items():
        is_new = _write_new_file(Path(name), template, target=target, install=install)
        (result.written if is_new else result.kept).append(Path(name))
    if not existing and Path(LOCK_NAME).exists():
        result.kept.append(Path(LOCK_NAME))
    elif not existing:
        lock("evals:suite", lockfile=LOCK_NAME)
        result.written.append(Path(LOCK_NAME))
    return result


def _list_starter_templates() -> dict[str, str]:
    templates = {
        "evals/__init__.py": "package.py",
        "evals/basics.py": "basics.py",
        "evals/targets.py": "targets.py",
        "tests/test_evals.py": "tests.py",
    }
    # Settings may be in one file only, and the package's names are the defaults.
    return templates if read_config() else templates | {"evalkit.toml": "evalkit.toml"}


def new_case(
    name: str,
    *,
    episode: str = "direct",
    package: str = "evals",
    trace: Trace | None = None,
    turn_index: int = -1,
) -> NewCase:
    """Write a case with TODOs, which `check` reports until it is filled in and registered.

    Args:
        name: The case's name, such as `support.no-promise`. A directory before it, as in
            `safety/no-leak`, is created under `package`.
        episode: The kind of episode, such as `multi-turn` or `workflow`.
        package: The package that receives the module.
        trace: A recorded conversation. The case sends one of its messages again, after the history.
            The secrets of the environment and of `secret_env` are redacted.
        turn_index: The turn of `trace`, as for `Episode.from_trace`.

    Returns:
        The new file's `path`, and the `import_line` and `reference` that register its case.

    Raises:
        ConfigError: `name` or `episode` is invalid, `package` is missing, or the file exists.
    """
    kind = episode.replace("_", "-").removesuffix("-episode")
    if kind not in EPISODES:
        raise ConfigError(
            f"There is no kind of episode {episode!r}. {format_suggestion(kind, EPISODES)}"
        )
    if trace is not None and kind != "direct":
        raise ConfigError(f"A case from a trace has a direct episode, not {episode!r}.")
    parts = name.removesuffix(".py").removeprefix(f"{package}/").split("/")
    for part in parts:
        CaseId(part, version=1)
    package_directory = Path(*package.split("."))
    if not package_directory.is_dir():
        raise ConfigError(f"There is no package {package!r} here. Run `evalkit init` first.")
    *parents, module = map(_to_identifier, parts)
    path = package_directory.joinpath(*parents, f"{module}.py")
    case = NewCase(path, f"from {'.'.join([package, *parents])} import {module}", f"{module}.case")
    values = {"name": ".".join(parts), "kind": kind, "grader": EPISODES[kind]}
    recorded = trace and RecordedCase(trace, turn_index, _load_secrets(), module)
    if path.with_suffix("").exists() or not _write_new_file(
        path, "case.py", new=case, recorded=recorded, **values
    ):
        raise ConfigError(f"{path} exists, so nothing was written. Choose another name.")
    for file_name, content in recorded.files.items() if recorded else ():
        path.with_name(file_name).write_bytes(content)
    return case


def _load_secrets() -> Secrets:
    secrets = Secrets.from_environment()
    secrets.declare(map(SecretVariable, read_config().get("secret_env", ())))
    return secrets


def _to_identifier(name: str) -> str:
    word = re.sub(r"[.\-]", "_", name).lower()
    is_reserved = keyword.iskeyword(word) or word in ("suite", "target", "ek")
    is_valid = word.isidentifier() and not word.startswith("_") and not is_reserved
    return word if is_valid else f"case_{word}"


def _write_new_file(path: Path, template: str, **values: object) -> bool:
    """Render `template` to `path`. Return false, and change nothing, if `path` exists."""
    text = _TEMPLATES.get_template(f"{template}.jinja").render(values)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if path.is_symlink() or path.exists():
            return False
        raise ConfigError(
            f"Cannot write {path}: {error}. Check the permissions and free space of its directory."
        ) from error
    return True
