"""Reading and writing `evalkit.lock`: TOML, sorted, with one line for each id."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, NoReturn

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from evalkit._utils.atomic_write import write_text_atomically
from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_validation_error
from evalkit.audit.result import format_path
from evalkit.fingerprints.ownership import is_project_root

LOCK_NAME = "evalkit.lock"
FORMAT = 1
# What a section's entries cover. Revision 1 does not record accepts={"silence"}.
REVISION = 2

_HEADER = "# Written by `evalkit lock`. Commit it."

_Id = Annotated[str, StringConstraints(pattern=r"^[^/ ]+/v[0-9]{1,100}( in [^/ ]+)?$")]


class Section(BaseModel):
    """One suite's ids and their fingerprints. `configured` marks the project's own suites."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    configured: bool = False
    revision: int = 1
    cases: dict[_Id, str] = Field(default_factory=dict)
    graders: dict[_Id, str] = Field(default_factory=dict)


class _Document(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    format: int = Field(ge=FORMAT)
    suites: dict[str, Section] = Field(default_factory=dict)


def find_lock(source_file: str) -> Path:
    """Return the lock in the working directory or else in the project of `source_file`."""
    directories = [Path.cwd()]
    for directory in Path(source_file).absolute().parents:
        directories.append(directory)
        if is_project_root(directory):
            break
    return (
        next(
            (candidate for candidate in directories if (candidate / LOCK_NAME).is_file()),
            directories[0],
        )
        / LOCK_NAME
    )


def read_lock(path: Path) -> dict[str, Section] | None:
    """The sections by the name of their suite, or `None` if there is no such file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        data = tomllib.loads(text)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {format_path(path)}: {error.strerror}.") from error
    except UnicodeDecodeError:
        _raise_invalid_lock(path, "it is not in UTF-8")
    except (ValueError, RecursionError) as error:
        _raise_invalid_lock(
            path, "it has an unresolved merge conflict" if "\n<<<<<<<" in text else str(error)
        )
    if type(version := data.get("format")) is int and version > FORMAT:
        raise ConfigError(
            f"{format_path(path)} has format {version}, and this evalkit reads format {FORMAT}. "
            "Upgrade evalkit."
        )
    try:
        return _Document.model_validate(data).suites
    except ValidationError as error:
        _raise_invalid_lock(path, format_validation_error(error))


def _raise_invalid_lock(path: Path, cause: str) -> NoReturn:
    raise ConfigError(
        f"{format_path(path)} cannot be read as a lock: {cause}. Restore it from version control, "
        "then run `evalkit lock`."
    ) from None


def write_lock(path: Path, sections: dict[str, Section]) -> None:
    # A lock in a mistyped directory would enforce nothing, so the directory is not created.
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {format_path(path)}: its directory does not exist.")
    lines = [_HEADER, f"format = {FORMAT}"]
    for name, section in sorted(sections.items()):
        table = f"suites.{_quote_string(name)}"
        settings = ["configured = true"] if section.configured else []
        if section.revision > 1:
            settings.append(f"revision = {section.revision}")
        if settings:
            lines += ["", f"[{table}]", *settings]
        for part, entries in (("cases", section.cases), ("graders", section.graders)):
            lines += ["", f"[{table}.{part}]"]
            lines += [
                f"{_quote_string(key)} = {_quote_string(entries[key])}" for key in sorted(entries)
            ]
    write_text_atomically(path, "\n".join([*lines, ""]))


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_line_numbers(path: Path) -> dict[str, int]:
    """The line of each id in the file."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return {line.split('"')[1]: n for n, line in enumerate(lines, 1) if line.startswith('"')}
