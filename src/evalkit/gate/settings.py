"""The gate's settings and detected commands. Both come from the base, never from the change."""

import contextlib
import hashlib
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import attrs
lazy from platformdirs import user_cache_path

from evalkit._utils.atomic_write import write_text_atomically
from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    parse_names,
    require_count,
    require_positive,
)
from evalkit.config import CommonOptions, Count, get_validators, parse_config, parse_table
from evalkit.gate.git import Tree

COMMAND_STAGES = ("build", "lint", "types", "tests")
BUILT_IN_SUITES = ("scope", "regressions")
_MANIFESTS = ("pyproject.toml", "setup.py", "package.json", "Cargo.toml", "go.mod", "Makefile")
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile")
_MARKER_FILES = (*_MAKEFILES, "package.json", "pyproject.toml", "setup.cfg", "tox.ini", "mypy.ini")
_TASK_NAMES = frozendict(
    build=("build",),
    lint=("lint",),
    types=("typecheck", "type-check", "types", "check-types", "mypy"),
    tests=("test", "tests"),
)
_PYTEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test)\.py$")

# `None` means not set, and `False` means turned off.
type Switch = str | Literal[False] | None


def _parse_switch(key: str, value: object) -> Switch:
    if value is False or (isinstance(value, str) and value.strip() and "\0" not in value):
        return value
    kind = "a command" if key in COMMAND_STAGES else "a model"
    raise ConfigError(
        f"{key} must be {kind} in quotes, or false to turn it off, not {format_short_repr(value)}."
    )


def _parse_list(key: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, (str, list)):
        raise ConfigError(f"{key} must be a list of strings, not {format_short_repr(value)}.")
    if key == "allow" and value == []:
        raise ConfigError(f"{key} is empty, so no change could pass. List paths, or remove it.")
    return tuple(dict.fromkeys(parse_names(key, value)))


def _parse_suites(key: str, value: Any) -> tuple[str, ...]:
    names = () if value is False else _parse_list(key, value)
    for name in names:
        if name not in BUILT_IN_SUITES and ":" not in name:
            raise ConfigError(
                f"{key} contains {name!r}, which is not built in and not a module:attribute. "
                + format_suggestion(name, BUILT_IN_SUITES)
            )
    return names


_SwitchKey = Annotated[Switch, _parse_switch]
_ListKey = Annotated[tuple[str, ...], _parse_list]


@frozen
class GateTable:
    """The keys of the `[gate]` table."""

    build: _SwitchKey = None
    lint: _SwitchKey = None
    types: _SwitchKey = None
    tests: _SwitchKey = None
    suites: Annotated[tuple[str, ...], _parse_suites] = BUILT_IN_SUITES
    review: _SwitchKey = None
    judge: _SwitchKey = None
    target: _ListKey = ("evals:target",)
    test_paths: _ListKey = ()
    allow: _ListKey = ()
    protect: _ListKey = ()
    max_lines: Count = None
    max_files: Count = None
    regression_commands: _ListKey = ()
    timeout: Annotated[float, require_positive] = 1800.0
    revise_timeout: Annotated[float, require_positive] = 3600.0
    max_diff_chars: Annotated[int, require_count] = 120_000


@frozen
class Settings(GateTable):
    """The table in the file `source`, whose directory is `project`, such as `app/`.

    `run_options` are the top-level settings that apply to listed suites.
    """

    source: str | None = None
    project: str = ""
    secret_env: tuple[str, ...] = ()
    run_options: Mapping[str, Any] = attrs.Factory(dict)
    detected_stages: tuple[str, ...] = ()

    @property
    def table(self) -> str:
        """The table's location, for messages."""
        if self.source and self.source.endswith("pyproject.toml"):
            return f"[tool.evalkit.gate] in {self.source}"
        return f"[gate] in {self.source or 'evalkit.toml'}"

    def get_command(self, stage: str) -> Switch:
        command: Switch = getattr(self, stage)
        return command


def read_settings(base: Tree) -> Settings:
    """Read the nearest settings, from the working directory upwards.

    Without any, the project is the outermost of those directories that has a manifest.
    """
    start, outermost = PurePosixPath(base.repository.prefix), ""
    for directory in (start, *start.parents):
        project = f"{directory}/" if directory.name else ""
        if any(project + name in base.files for name in _MANIFESTS):
            outermost = project
        texts = base.read_texts(project + name for name in ("evalkit.toml", "pyproject.toml"))
        files = {path.removeprefix(project): text.encode() for path, text in texts.items()}
        try:
            config = parse_config(files.get)
            if "gate" in config:
                has_own_file = tomllib.loads(texts.get(f"{project}evalkit.toml", ""))
                source = project + ("evalkit.toml" if has_own_file else "pyproject.toml")
                return _parse_settings(Settings(source=source, project=project), config)
        except ConfigError as error:
            raise ConfigError(f"At the base, which is where the gate reads it: {error}") from None
    return Settings(project=outermost)


def _parse_settings(defaults: Settings, config: Mapping[str, Any]) -> Settings:
    inherited = {key: config[key] for key in ("judge", "target") if key in config}
    run_keys = ("tags", "exclude_tags", *get_validators(CommonOptions))
    return attrs.evolve(
        defaults,
        run_options={key: config[key] for key in run_keys if key in config},
        secret_env=tuple(config.get("secret_env", ())),
        **parse_table(GateTable, inherited | config["gate"], defaults.table),
    )


def get_nested_value(table: object, dotted_key: str) -> Any:
    """Return the value under a key such as `tool.ruff`, or `None`."""
    for key in dotted_key.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table


@frozen
class _Markers:
    """The input of detection: the project's top-level names, and the text of `_MARKER_FILES`."""

    names: list[str]
    texts: dict[str, str]
    has_pytest_files: bool

    def has_file(self, *names: str) -> bool:
        return any(name in self.names for name in names)

    def read_table(self, name: str, parse: Callable[[str], Any], key: str) -> dict[str, Any]:
        try:
            return dict(get_nested_value(parse(self.texts.get(name, "")), key))
        except ValueError, TypeError, RecursionError:
            return {}


def fill_detected_commands(settings: Settings, base: Tree) -> tuple[Settings, list[str]]:
    """Return `settings` with the unset commands detected, and a note that lists them."""
    unset_stages = [stage for stage in COMMAND_STAGES if settings.get_command(stage) is None]
    if not unset_stages:
        return settings, []
    project = settings.project
    paths = [path.removeprefix(project) for path in base.files if path.startswith(project)]
    texts = base.read_texts(project + name for name in _MARKER_FILES)
    markers = _Markers(
        sorted({path.partition("/")[0] for path in paths}),
        {path.removeprefix(project): text for path, text in texts.items()},
        any(map(_PYTEST_FILE.search, paths)),
    )
    commands, origin = _load_commands(markers, f"{base.repository.git_dir}:{project}")
    detected = {stage: commands[stage] for stage in unset_stages if stage in commands}
    summary = "; ".join(f"{stage} = {command}" for stage, command in detected.items())
    settings = attrs.evolve(settings, **detected, detected_stages=tuple(detected))
    return settings, [f"{origin}: {summary}"] if detected else []


def _load_commands(markers: _Markers, project_id: str) -> tuple[dict[str, Any], str]:
    """Return the commands and their origin. They are cached until `markers` change."""
    name, key = (hashlib.sha256(ascii(v).encode()).hexdigest()[:24] for v in (project_id, markers))
    cache_file = user_cache_path("evalkit") / "gate" / f"{name}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ConfigError):
        commands = json.loads(cache_file.read_bytes())[key]
        if all(parse_table(GateTable, commands, str(cache_file)).values()):
            return commands, "Remembered from an earlier run"
    commands = _detect_commands(markers)
    # With a read-only home directory, as in some containers, detection runs every time.
    with contextlib.suppress(ConfigError):
        write_text_atomically(cache_file, json.dumps({key: commands}, indent=2))
    return commands, "Detected from the base"


def _detect_commands(markers: _Markers) -> dict[str, str]:
    """Prefer a make target. Without one, join the commands of all detected languages."""
    languages = [_detect_python(markers), _detect_npm(markers)]
    if markers.has_file("Cargo.toml"):
        languages.append({"build": "cargo build --workspace", "tests": "cargo test --workspace"})
        if markers.has_file("clippy.toml", ".clippy.toml"):
            languages.append({"lint": "cargo clippy --workspace"})
    if markers.has_file("go.mod"):
        languages.append(
            {"build": "go build ./...", "lint": "go vet ./...", "tests": "go test ./..."}
        )
    commands = {
        stage: " && ".join(language[stage] for language in languages if stage in language)
        for stage in COMMAND_STAGES
    }
    makefile = "\n".join(markers.texts.get(name, "") for name in _MAKEFILES)
    rules = re.findall(r"(?m)^([\w .-]+):(?![:=]*=)", makefile)
    commands |= _select_tasks("make", {target for rule in rules for target in rule.split()})
    return {stage: command for stage, command in commands.items() if command}


def _select_tasks(runner: str, task_names: set[str]) -> dict[str, str]:
    return {
        stage: f"{runner} {name}"
        for stage, names in _TASK_NAMES.items()
        for name in reversed(names)
        if name in task_names
    }


def _detect_npm(markers: _Markers) -> dict[str, str]:
    scripts = markers.read_table("package.json", json.loads, "scripts")
    # `npm init` writes a test script that only fails.
    names = {name for name, script in scripts.items() if "no test specified" not in str(script)}
    lock_files = {"pnpm": "pnpm-lock.yaml", "yarn": "yarn.lock"}
    runner = next((tool for tool, file in lock_files.items() if markers.has_file(file)), "npm")
    commands = _select_tasks(f"{runner} run", names)
    if "test" in names:
        commands["tests"] = f"{runner} test"
    if markers.has_file("package.json") and markers.has_file("tsconfig.json"):
        commands.setdefault("types", "npx --no-install tsc --noEmit")
    return commands


def _detect_python(markers: _Markers) -> dict[str, str]:
    tools = markers.read_table("pyproject.toml", tomllib.loads, "tool")
    ini = markers.texts.get("setup.cfg", "") + markers.texts.get("tox.ini", "")
    commands = {}
    if "ruff" in tools or markers.has_file("ruff.toml", ".ruff.toml"):
        commands["lint"] = "python -m ruff check ."
    elif "[flake8]" in ini or markers.has_file(".flake8"):
        commands["lint"] = "python -m flake8"
    if "mypy" in tools or "[mypy]" in ini or markers.has_file("mypy.ini", ".mypy.ini"):
        # A path on the command line would override the files that the settings name.
        path_keys = {"files", "packages", "modules"} & {
            *tools.get("mypy", ()),
            *re.findall(r"(?m)^(\w+)\s*=", markers.texts.get("mypy.ini", "")),
        }
        commands["types"] = "python -m mypy" if path_keys else "python -m mypy ."
    elif "pyright" in tools or markers.has_file("pyrightconfig.json"):
        commands["types"] = "pyright"
    if "pytest" in tools or markers.has_file("pytest.ini") or markers.has_pytest_files:
        commands["tests"] = "python -m pytest"
    return commands
