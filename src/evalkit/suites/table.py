"""A family of cases, one for each row of data."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.text import escape_unprintable
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    require_callable,
    require_type,
)
from evalkit.core.evidence import Evidence
from evalkit.core.ids import (
    CaseId,
    Description,
    GraderId,
    find_caller_origin,
    find_calling_module_file,
)
from evalkit.episodes.episode import Episode
from evalkit.fingerprints.digest import Fingerprint, digest_text
from evalkit.grading.grader import Grader
from evalkit.suites.case import Case, Dimensions, Member
lazy from evalkit.environments.environment import Environment
lazy from evalkit.environments.faults import ToolFault
lazy from evalkit.fingerprints.digest import fingerprint_row_functions

_MAX_KEY_LENGTH = 200


class CaseTable[R, E: Evidence = Evidence](Member):
    """A family of cases with one case for each row, named `name[key]`.

    Args:
        id: The name and version that the cases share.
        description: The description that the cases share.
        rows: The data: models, dicts or any other objects.
        episode: A function from a row to its episode.
        grader: A grader, or a function from a row to one.
        key: A field name or a function of the row. It identifies a row when rows are added, moved
            or edited. The default is the field `id` or, without one, a digest of the row.
        tags: Tags, or a function from a row to its tags.
        dimensions: Dimensions, or a function from a row to its dimensions.
        world: A function from a row to its world.
        environment: An environment, or a function from a row to one.
        faults: Tool faults, or a function from a row to its faults.
        timeout: As for `Case`, for every row.
        needs: As for `Case`, for every row.
        opt_in: As for `Case`, for every row.

    Raises:
        ConfigError: `rows` is empty, a key is invalid or repeated, or a function raises.
    """

    def __init__(
        self,
        id: CaseId,
        description: Description,
        rows: Iterable[R],
        *,
        episode: Callable[[R], Episode[E]],
        grader: Callable[[R], Grader[E]] | Grader[E],
        key: str | Callable[[R], object] | None = None,
        tags: str | Iterable[str] | Callable[[R], str | Iterable[str]] = (),
        dimensions: Dimensions | Callable[[R], Dimensions] = (),
        world: Callable[[R], object] | None = None,
        environment: Environment | Callable[[R], Environment | None] | None = None,
        faults: Iterable[ToolFault] | Callable[[R], Iterable[ToolFault]] = (),
        timeout: float | None = None,
        needs: str | Iterable[str] = (),
        opt_in: bool = False,
    ) -> None:
        self.id = require_type("A table's id", id, CaseId, "Write ek.CaseId(name, version=1).")
        self.description = description
        self.rows = _validate_rows(id, rows)
        self.origin = find_caller_origin()
        require_callable("A table's episode", episode)
        self._episode, self._grader, self._world = episode, grader, world
        if not self.rows:
            raise ConfigError(f"Table {id} has no rows, so it would test nothing.")
        common_options: dict[str, Any] = {
            "timeout": timeout,
            "needs": needs if isinstance(needs, str) else tuple(needs),
            "opt_in": opt_in,
            "origin": self.origin,
            "module_file": find_calling_module_file(),
        }
        get_grader, get_tags, get_dimensions, get_world = map(
            _to_row_function, (grader, tags, dimensions, world)
        )
        if isinstance(faults, Iterable):
            faults = tuple(faults)
        get_environment, get_faults = map(_to_row_function, (environment, faults))
        self._environment_options = () if environment is None else (environment, faults)
        cases: list[Case[E]] = []
        for row_key, row in zip(_compute_keys(id, self.rows, key), self.rows, strict=True):
            try:
                case: Case[E] = Case(
                    CaseId(id.name, version=id.version, row=row_key),
                    description,
                    episode(row),
                    get_grader(row),
                    tags=get_tags(row),
                    dimensions=get_dimensions(row),
                    world=get_world(row),
                    environment=get_environment(row),
                    faults=get_faults(row),
                    **common_options,
                )
            except Exception as error:
                prefix = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
                raise ConfigError(f"Row {row_key!r} of table {id}: {prefix}{error}") from error
            cases.append(case)
        self._cases = tuple(cases)

    @property
    def cases(self) -> tuple[Case[E], ...]:
        """One case for each row, in order."""
        return self._cases

    @property
    def grader_ids(self) -> tuple[GraderId, ...]:
        """The ids of the rows' graders. There is usually one."""
        return tuple(dict.fromkeys(case.grader.id for case in self._cases))

    def episode_fingerprint(self) -> Fingerprint:
        """Return a digest of `episode`, `world`, `environment` and `faults`, excluding the rows."""
        return self._compute_fingerprint((self._episode, self._world, *self._environment_options))

    def grader_fingerprint(self) -> Fingerprint:
        """Return a digest of the `grader` function, excluding the rows."""
        return self._compute_fingerprint(self._grader)

    def _compute_fingerprint(self, functions: object) -> Fingerprint:
        return fingerprint_row_functions(functions, self.rows)

    def __len__(self) -> int:
        return len(self._cases)

    def __repr__(self) -> str:
        return f"<CaseTable {self.id} of {len(self)}>"


def _validate_rows[R](table_id: CaseId, rows: Iterable[R]) -> tuple[R, ...]:
    # Iterating these would yield characters, keys or column names instead of rows.
    is_not_row_list = isinstance(rows, (str, bytes, Mapping)) or hasattr(rows, "columns")
    if is_not_row_list or not (hasattr(rows, "__iter__") or hasattr(rows, "__getitem__")):
        raise ConfigError(
            f"Table {table_id} takes a list of rows, not a {type(rows).__name__}. Read a file with "
            'ek.load_rows(path, Model), and give a data frame as frame.to_dict("records").'
        )
    return tuple(rows)


def _to_row_function(option: object) -> Callable[[Any], Any]:
    if callable(option):
        return option
    constant = (
        tuple(option) if isinstance(option, Iterable) and not isinstance(option, str) else option
    )
    return lambda _row: constant


def _compute_keys(
    table_id: CaseId, rows: tuple[Any, ...], key: str | Callable[[Any], object] | None
) -> list[str]:
    if key is None and "id" not in _list_field_names(rows[0]):
        return _compute_content_keys(rows)
    row_numbers: dict[str, int] = {}
    for row_number, row in enumerate(rows, 1):
        try:
            value = key(row) if callable(key) else _get_field(table_id, row, key or "id")
        except ConfigError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(
                f"The key of row {row_number} of table {table_id}: {cause}"
            ) from error
        text = "" if value is None else escape_unprintable(" ".join(str(value).split()))
        if not 0 < len(text) <= _MAX_KEY_LENGTH:
            raise ConfigError(
                f"Row {row_number} of table {table_id} has the key {format_short_repr(value)}. "
                f"A key has 1 to {_MAX_KEY_LENGTH} characters."
            )
        if row_numbers.setdefault(text, row_number) != row_number:
            raise ConfigError(
                f"Rows {row_numbers[text]} and {row_number} of table {table_id} both "
                f"have the key {text!r}. "
                "Correct one, or choose a key= that tells them apart."
            )
    return list(row_numbers)


def _compute_content_keys(rows: tuple[Any, ...]) -> list[str]:
    digest_counts: Counter[str] = Counter()
    keys = []
    for row in rows:
        digest = digest_text(json.dumps(to_json_value(row), sort_keys=True))[:12]
        digest_counts[digest] += 1
        keys.append(digest if digest_counts[digest] == 1 else f"{digest}-{digest_counts[digest]}")
    return keys


def _list_field_names(row: object) -> list[str]:
    names = row if isinstance(row, Mapping) else dir(row)
    return [name for name in map(str, names) if not name.startswith(("_", "model_"))]


def _get_field(table_id: CaseId, row: object, name: str) -> object:
    try:
        return row[name] if isinstance(row, Mapping) else getattr(row, name)
    except KeyError, AttributeError:
        raise ConfigError(
            f"A row of table {table_id} has no field {name!r} to use as its key. "
            + format_suggestion(name, _list_field_names(row))
        ) from None
