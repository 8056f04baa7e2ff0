"""The dataset viewer's responses, and their cache on disk. Unknown keys are ignored."""

import hashlib
import json
import re
import warnings
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt
lazy from platformdirs import user_cache_path

from evalkit._utils.atomic_write import write_atomically
from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit.http.urls import redact_url

# This takes 1,000 requests. A larger download without `limit` is probably unintended.
MAX_ROWS_WITHOUT_LIMIT = 100_000


@frozen(repr=False)
class SplitQuery:
    """The requested split, and the server to request it from."""

    endpoint: str
    dataset: str
    config: str | None
    split: str | None


class SplitName(BaseModel):
    config: str
    split: str


class Splits(BaseModel):
    """`pending` and `failed` are the configs whose splits the service does not know."""

    splits: list[SplitName]
    pending: list[Any] = []
    failed: list[Any] = []


class Feature(BaseModel):
    name: str
    type: Any

    def get_label_names(self) -> list[str] | None:
        """Return the names of a ClassLabel or a list of ClassLabels, and otherwise `None`."""
        feature_type = self.type[0] if isinstance(self.type, list) and self.type else self.type
        if isinstance(feature_type, dict) and "feature" in feature_type:
            feature_type = feature_type["feature"]
        if isinstance(feature_type, dict) and feature_type.get("_type") == "ClassLabel":
            names = feature_type.get("names")
            return names if isinstance(names, list) else None
        return None


class PageRow(BaseModel):
    row_idx: int
    row: dict[str, Any]
    truncated_cells: list[str] = []


class Page(BaseModel):
    """Consecutive rows. With `partial`, the service holds only the start of a large split."""

    features: list[Feature]
    rows: list[PageRow]
    num_rows_total: NonNegativeInt
    partial: bool = False

    def count_expected_rows(self, limit: int | None) -> int:
        return min(limit or self.num_rows_total, self.num_rows_total)

    def require_complete(self, dataset: str, limit: int | None) -> None:
        """Raise `ConfigError` if the service has only a prefix of the requested rows."""
        total = self.num_rows_total
        if self.partial and (limit is None or limit > total):
            raise ConfigError(
                f"The service holds only the first {total:,} rows of {dataset}, which is too "
                f"large for it. Pass limit={total} or less."
            )

    def require_limit_if_large(self, dataset: str, limit: int | None) -> None:
        if limit is None and self.num_rows_total > MAX_ROWS_WITHOUT_LIMIT:
            raise ConfigError(
                f"{dataset} has {self.num_rows_total:,} rows, which come 100 to a request. "
                "Say how many you want with limit=."
            )


CACHE_FORMAT = 1


def get_cache_path(split_query: SplitQuery, directory: Path | None) -> Path:
    if directory is None:
        directory = user_cache_path("evalkit", appauthor=False) / "hub"
    key = json.dumps(
        [
            redact_url(split_query.endpoint),
            split_query.dataset,
            split_query.config,
            split_query.split,
        ]
    )
    slug = re.sub(r"[^A-Za-z0-9]+", "-", split_query.dataset)[:60].strip("-")
    return directory / f"{slug}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def read_cache(file: Path) -> Page | None:
    """Return the cached page, or `None` if the file is missing or corrupt."""
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] <= CACHE_FORMAT:
            return Page.model_validate(stored["page"])
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        return None
    raise ConfigError(f"{file} was written by a newer evalkit. Upgrade, or pass refresh=True.")


def write_cache(file: Path, page: Page) -> None:
    """Replace the file atomically, with mode 0600 since the dataset may be private."""
    rows = [vars(item) for item in page.rows]
    text = json.dumps(
        {"format": CACHE_FORMAT, "page": page.model_dump(exclude={"rows"}) | {"rows": rows}}
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(file, 0o600) as draft:  # The rows may be of a private dataset.
            draft.write_bytes(text.encode())
    except OSError as error:
        message = (
            f"The rows could not be cached in {file.parent}: {error}. Pass another cache_dir=."
        )
        warnings.warn(message, stacklevel=3)
