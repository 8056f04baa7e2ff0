"""Typed rows from a dataset on the Hugging Face Hub."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import require_count, require_text
from evalkit.datasets.columns import Columns, FieldKind, FieldType
from evalkit.datasets.hub_pages import Page, SplitQuery, get_cache_path, read_cache, write_cache
from evalkit.datasets.raw_table import RawTable
from evalkit.datasets.validation import build_rows
from evalkit.http.urls import get_origin, require_url, validate_headers
lazy from evalkit.datasets.hub_client import download_rows

ENDPOINT = "https://datasets-server.huggingface.co"


def load_hub_rows[Row: BaseModel](
    dataset: str,
    model: type[Row],
    *,
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    list_separator: str | Mapping[str, str] | None = None,
    token: str | None = None,
    refresh: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
) -> list[Row]:
    """Read a split of a Hugging Face dataset into one pydantic `model` for each row.

    Args:
        dataset: The dataset's name on the Hub.
        model: The class of a row.
        config: The configuration. Optional if there is only one, or one named `default`.
        split: The split. Optional if there is only one.
        limit: The maximum number of rows, counted from the first.
        list_separator: As for `load_rows`.
        token: An access token, which is never stored. The default, `HF_TOKEN`, is sent only to
            Hugging Face's own endpoint.
        refresh: Whether to download rows that are already cached.
        cache_dir: The cache directory. The default is `evalkit/hub` in the user's cache.
        endpoint: The URL of another server with the dataset viewer's API.

    Returns:
        The rows, in order.

    Raises:
        ConfigError: A name, the token or a row is invalid.
        ServiceError: The service failed.
    """
    columns = Columns(model, list_separator)
    split_query = SplitQuery(
        require_url("endpoint", ENDPOINT if endpoint is None else endpoint).rstrip("/"),
        require_text("dataset", dataset),
        None if config is None else require_text("config", config),
        None if split is None else require_text("split", split),
    )
    if limit is not None:
        require_count("limit", limit)

    build_page_rows = partial(_build_page_rows, dataset, model, columns, limit)
    file = get_cache_path(split_query, None if cache_dir is None else Path(cache_dir))
    page = None if refresh else read_cache(file)
    if page is None or len(page.rows) < page.count_expected_rows(limit):
        _require_online(dataset, page)
        page = download_rows(
            split_query,
            _build_headers(token, split_query.endpoint),
            limit,
            validate_first_page=build_page_rows,
        )
        write_cache(file, page)
    page.require_complete(dataset, limit)
    return build_page_rows(page)


def _build_page_rows[Row: BaseModel](
    dataset: str, model: type[Row], columns: Columns, limit: int | None, page: Page
) -> list[Row]:
    return build_rows(_to_raw_table(page, dataset, columns, limit), model, columns)


def _require_online(dataset: str, cached: Page | None) -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        detail = f": only its first {len(cached.rows):,} rows are cached" if cached else ""
        raise ConfigError(
            f"HF_HUB_OFFLINE is set, and {dataset} needs a download{detail}. Unset it for one run."
        )


def _build_headers(token: str | None, endpoint: str) -> dict[str, str]:
    if token is None and get_origin(endpoint) == get_origin(ENDPOINT):
        token = os.environ.get("HF_TOKEN")
    if token is not None and not isinstance(token, str):
        raise ConfigError(f"token must be text, not a {type(token).__name__}.")
    token = (token or "").strip()
    return validate_headers({"Authorization": f"Bearer {token}"} if token else {})


def _to_raw_table(page: Page, dataset: str, columns: Columns, limit: int | None) -> RawTable:
    table = RawTable(dataset, unit="row")
    labels = {
        feature.name: names
        for feature in page.features
        if (names := feature.get_label_names())
        and (column := columns.find(feature.name))
        and _expects_label_names(column.field_type)
    }
    for item in page.rows[:limit]:
        for name in item.truncated_cells:
            if columns.find(name) or columns.allows_extra:
                raise table.create_error(
                    item.row_idx,
                    f"the service cut the column {name!r} short. "
                    "Download the dataset's file, and read it with load_rows.",
                )
        resolved = {
            name: _resolve_label(item.row[name], labels[name])
            for name in labels
            if name in item.row
        }
        table.add(item.row_idx, item.row | resolved)
    return table


def _expects_label_names(field_type: FieldType) -> bool:
    if field_type.item:
        return _expects_label_names(field_type.item)
    return field_type.kind is FieldKind.TEXT or any(
        isinstance(getattr(choice, "value", choice), str) for choice in field_type.choices
    )


def _resolve_label(label: Any, names: list[str]) -> Any:
    """Convert a class label's index to its name. A withheld label has the index -1."""
    if isinstance(label, list):
        return [_resolve_label(item, names) for item in label]
    if type(label) is not int:
        return label
    return names[label] if 0 <= label < len(names) else None
