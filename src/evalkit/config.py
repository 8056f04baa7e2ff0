"""The options that evalkit's commands share, and the configuration file that sets them.

Each option is declared once, as `Annotated[type, validator]` in one of the groups here. `Settings`
and the options of `run`, `harden`, `calibrate` and `suite_tests` inherit the groups that they use.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypedDict, cast, get_type_hints
lazy import tomllib

lazy import pydantic

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    format_validation_error,
    require_count,
    require_fraction,
    require_positive,
    require_text,
    require_type,
)
lazy from evalkit.results.threshold import Threshold, parse_thresholds

# Takes an option's name and value. Returns the value to use, or raises `ConfigError`.
type Validator = Callable[[str, Any], Any]

# The singular keys are the names of the flags.
_KEY_ALIASES = frozendict(tag="tags", exclude_tag="exclude_tags")


def _require_bool(name: str, value: object) -> bool:
    return require_type(name, value, bool)


def _require_string(name: str, value: object) -> str:
    return require_type(name, value, str)


def _require_table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{name} must be a table, not {format_short_repr(value)}.")
    return value


def _parse_strings(name: str, value: object) -> list[str]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list) or not all(isinstance(item, str) for item in strings):
        raise ConfigError(
            f"{name} must be a string or a list of strings, not {format_short_repr(value)}."
        )
    return strings


def _require_thresholds(name: str, value: object) -> object:
    parse_thresholds(name, value)
    return value  # The file's tables stay JSON data, which can be sent to another process.


# An alias is evaluated on demand, so reading the settings does not import `Threshold`.
type Thresholds = Threshold | Sequence[Threshold | Mapping[str, Any]] | None

Count = Annotated[int | None, require_count]
PositiveNumber = Annotated[float | None, require_positive]
Flag = Annotated[bool | None, _require_bool]
Text = Annotated[str | None, require_text]
Strings = Annotated[list[str], _parse_strings]


class RequestOptions(TypedDict, total=False):
    """Limits on the load that a command puts on agents and models."""

    concurrency: Count
    """The maximum number of trials in flight, 8 by default."""
    requests_per_minute: PositiveNumber
    """The maximum rate of requests to models and HTTP targets."""


class BudgetOptions(TypedDict, total=False):
    """Limits on the total usage of agents, simulated users and the judge."""

    max_cost: PositiveNumber
    """Start no more trials once the total cost reaches this many US dollars."""
    max_tokens: Count
    """Start no more trials once this many tokens have been used."""


class PolicyOptions(TypedDict, total=False):
    """The conditions under which a run passes. By default every trial must pass."""

    min_passes: Count
    """The number of a case's repeats that must pass."""
    min_pass_rate: Annotated[float | None, require_fraction]
    """The fraction of each target's trials that must pass."""
    allow_skipped: Flag
    """Accept trials that are skipped because a variable in `Case.needs` is not set."""
    allow_unjudged: Flag
    """Accept checks that are undecided only because no judge is configured."""
    thresholds: Annotated[Thresholds, _require_thresholds]
    """Bounds on each target's scores, latency and usage. See `Threshold`."""


class TrialOptions(TypedDict, total=False):
    """How each case is executed."""

    repeats: Count
    """The number of trials of each case on each target, 1 by default."""
    timeout: PositiveNumber
    """The timeout in seconds of a case that sets none, 300 by default."""


class FailFastOptions(TypedDict, total=False):
    """Whether a run continues after a failure."""

    fail_fast: Flag
    """Stop at the first trial that fails or errors."""


class WorkerOptions(TypedDict, total=False):
    """Where episodes are executed. By default that is the current process."""

    workers: Count
    """Execute episodes in this many local processes, for CPU-bound agents."""
    dask: Text
    """Execute episodes on the Dask cluster whose scheduler has this address."""


class CommonOptions(RequestOptions, BudgetOptions, PolicyOptions, TrialOptions, total=False):
    """The settings that apply wherever a suite runs: `evalkit run`, pytest and the gate."""


class Settings(CommonOptions, FailFastOptions, WorkerOptions, total=False):
    """The contents of `evalkit.toml`, or of `[tool.evalkit]` in `pyproject.toml`.

    The owners of the `gate` and `harden` tables validate them with `parse_table`.
    """

    suite: Strings
    package: Strings
    target: Strings
    tags: Strings
    exclude_tags: Strings
    secret_env: Strings
    judge: Annotated[str, _require_string]
    store: Annotated[str, _require_string]
    gate: Annotated[dict[str, Any], _require_table]
    harden: Annotated[dict[str, Any], _require_table]


def read_config(directory: Path = Path()) -> Settings:
    """Return the validated settings of the project in `directory`."""
    return parse_config(lambda name: _read_optional_file(directory / name))


def find_parent_project() -> Path | None:
    """Return the nearest parent directory with settings, if the working directory has none."""
    working_directory = Path.cwd()
    for directory in (working_directory, *working_directory.parents):
        try:
            if read_config(directory):
                return None if directory == working_directory else directory
        except ConfigError:
            return None
    return None


def parse_config(read_file: Callable[[str], bytes | None]) -> Settings:
    """Return the validated settings. `read_file` returns a file's content, or `None` if absent."""
    table = _parse_toml("evalkit.toml", read_file("evalkit.toml"))
    tools = _parse_toml("pyproject.toml", read_file("pyproject.toml")).get("tool", {})
    tool_table = tools.get("evalkit", {}) if isinstance(tools, dict) else {}
    if table and tool_table:
        raise ConfigError("Both evalkit.toml and pyproject.toml have settings. Keep them in one.")
    if "tool" in table or "evalkit" in table:
        raise ConfigError("In evalkit.toml the keys go at the top level. Remove the table header.")
    source = "evalkit.toml" if table else "[tool.evalkit] in pyproject.toml"
    return cast(Settings, parse_table(Settings, table or tool_table, source))


def parse_table(schema: type, table: object, source: str) -> dict[str, Any]:
    """Validate a TOML table.

    Args:
        schema: A class whose annotations declare the keys. A key is validated by the `Validator` in
            its `Annotated[type, validator]` or, without one, strictly by pydantic.
        table: The parsed table. A key may have hyphens in place of underscores.
        source: The table's location, for error messages.

    Returns:
        The validated values of the keys that the table sets.

    Raises:
        ConfigError: A key is unknown or repeated, or its value is invalid.
    """
    annotations, validators = _get_annotations(schema), get_validators(schema)
    values = {}
    for raw_key, value in _require_table(source, table).items():
        key = raw_key.replace("-", "_")
        key = _KEY_ALIASES.get(key, key)
        if key not in annotations:
            suggestion = format_suggestion(key, annotations)
            raise ConfigError(f"{source} has the unknown key {raw_key!r}. {suggestion}")
        if key in values:
            raise ConfigError(f"{source} sets {key} twice. Remove one.")
        try:
            if key in validators:
                values[key] = validators[key](raw_key, value)
            else:
                values[key] = _validate_type(raw_key, value, annotations[key])
        except ConfigError as error:
            raise ConfigError(f"In {source}, {error}") from None
    return values


def get_validators(schema: type) -> Mapping[str, Validator]:
    """Return the validator of each field of `schema` that declares one."""
    return {
        name: metadata
        for name, annotation in _get_annotations(schema).items()
        for metadata in getattr(annotation, "__metadata__", ())
        if callable(metadata)
    }


@cache
def _get_annotations(schema: type) -> Mapping[str, Any]:
    return get_type_hints(schema, include_extras=True)


def _validate_type(name: str, value: object, annotation: Any) -> Any:
    try:
        return pydantic.TypeAdapter(annotation).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        detail = format_validation_error(error, include_input=True)
        raise ConfigError(f"{name} is not valid: {detail}.") from None


def _read_optional_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error


def _parse_toml(file_name: str, content: bytes | None) -> dict[str, Any]:
    if not content:
        return {}
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(
            f"{file_name} is not in UTF-8, which TOML requires. Convert it."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file_name} is not valid TOML: {error}.") from None
