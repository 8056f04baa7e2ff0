"""Paging through the dataset viewer's API."""

from collections.abc import Callable, Mapping
from urllib.parse import urlencode

from pydantic import BaseModel, ValidationError

from evalkit._utils.errors import ConfigError, ServiceError
from evalkit._utils.event_loop import run_blocking
from evalkit.core.scope import RunScope, run_scope
from evalkit.datasets.hub_pages import Page, SplitQuery, Splits
from evalkit.datasets.raw_table import format_names
from evalkit.http.responses import MIB, HttpResponse, RequestFailure
from evalkit.http.retries import RetryingClient
from evalkit.http.transport import Request

PAGE_ROWS = 100  # The service's maximum page size.
MAX_PAGE_BYTES = 64 * MIB
_RETRIES = 6
_TIMEOUT_SECONDS = 120

_TOKEN_HINT = (
    "Check the dataset's name. If it is private or gated, set HF_TOKEN, or pass token=, "
    "for an account that has access."
)
# The service answers 401 without a token, and 404 with one, to a dataset that is absent or private.
_CONFIG_ERROR_HINTS = {
    401: _TOKEN_HINT,
    403: _TOKEN_HINT,
    404: "Check the names of the dataset, config and split, and that the token has access.",
    422: "Check the names of the dataset, config and split.",
    501: "The viewer does not serve this dataset. Download its file, and read it with load_rows.",
}


class _PageTooLargeError(Exception):
    """The service will not send this many rows at once. The same request cannot succeed later."""


def download_rows(
    split_query: SplitQuery,
    headers: Mapping[str, str],
    limit: int | None,
    *,
    validate_first_page: Callable[[Page], object],
) -> Page:
    """Return the rows as one page. If `validate_first_page` raises, no more are requested."""

    async def download_in_scope() -> Page:
        scope = RunScope()  # Keeps one connection open from page to page.
        run_scope.set(scope)
        try:
            return await _ViewerClient(split_query, headers).fetch_rows(limit, validate_first_page)
        finally:
            await scope.aclose()

    return run_blocking(download_in_scope())


class _ViewerClient:
    def __init__(self, split_query: SplitQuery, headers: Mapping[str, str]) -> None:
        self._query, self._headers = split_query, headers
        subject = f"Asked for {split_query.dataset}, the dataset viewer"
        self._client = RetryingClient(
            subject, split_query.endpoint, ServiceError, retries=_RETRIES, can_resend=True
        )
        self._client.register_credentials(split_query.endpoint, headers)
        self._page_rows = PAGE_ROWS

    async def fetch_rows(
        self, limit: int | None, validate_first_page: Callable[[Page], object]
    ) -> Page:
        names = await self._resolve_split()
        merged = await self._fetch_page(names, 0, limit or PAGE_ROWS)
        merged.require_complete(self._query.dataset, limit)
        merged.require_limit_if_large(self._query.dataset, limit)
        validate_first_page(merged)
        while (missing_count := merged.count_expected_rows(limit) - len(merged.rows)) > 0:
            page = await self._fetch_page(names, len(merged.rows), missing_count)
            if (page.num_rows_total, page.features) != (merged.num_rows_total, merged.features):
                raise ServiceError(f"{self._query.dataset} changed while it was read. Try again.")
            merged.rows += page.rows
        return merged

    async def _resolve_split(self) -> dict[str, str]:
        """Return the config and split names, and request them if either was omitted."""
        dataset, config, split = self._query.dataset, self._query.config, self._query.split
        if config and split:
            return {"config": config, "split": split}
        available = await self._fetch_json("splits", {}, Splits)
        candidates = [
            name
            for name in available.splits
            if config in (None, name.config) and split in (None, name.split)
        ]
        candidates = [name for name in candidates if name.config == "default"] or candidates
        has_unlisted_configs = not config and bool(available.pending or available.failed)
        if len(candidates) == 1 and (candidates[0].config == "default" or not has_unlisted_configs):
            return candidates[0].model_dump()
        choices = format_names(
            f"{name.config}/{name.split}" for name in candidates or available.splits
        )
        suffix = " Other configs are not ready." if has_unlisted_configs else ""
        raise ConfigError(
            f"Say which part of {dataset} to read, with config= and split=. It has these, as "
            f"config/split: {choices}.{suffix}"
        )

    async def _fetch_page(self, names: dict[str, str], offset: int, max_rows: int) -> Page:
        length = min(max_rows, self._page_rows)
        try:
            page = await self._fetch_json(
                "rows", {**names, "offset": offset, "length": length}, Page
            )
        except _PageTooLargeError:
            if length == 1:
                raise ConfigError(
                    f"The dataset viewer cannot send row {offset} of {self._query.dataset}, even "
                    "by itself: TooBigContentError. Download the dataset's file, and read it with "
                    "load_rows."
                ) from None
            self._page_rows = length // 2
            return await self._fetch_page(names, offset, max_rows)
        indexes = [item.row_idx for item in page.rows]
        is_consecutive = indexes == list(range(offset, offset + len(indexes)))
        if not is_consecutive or (not indexes and offset < page.num_rows_total):
            raise self._client.create_error(
                RequestFailure(f"did not send the rows from {offset} on, in order")
            )
        return page

    async def _fetch_json[T: BaseModel](
        self, path: str, query: Mapping[str, object], response_type: type[T]
    ) -> T:
        def parse_response(response: HttpResponse) -> T:
            if path == "rows" and response.headers.get("X-Error-Code") == "TooBigContentError":
                raise _PageTooLargeError
            if response.status_code != 200:
                raise self._client.classify_status(response, _TOKEN_HINT)
            try:
                return response_type.model_validate(response.json())
            except ValidationError:
                raise RequestFailure(f"sent something other than {path}", response.text) from None

        parameters = urlencode({"dataset": self._query.dataset, **query})
        url = f"{self._query.endpoint}/{path}?{parameters}"
        request = Request(
            url, self._headers, method="GET", timeout=_TIMEOUT_SECONDS, max_bytes=MAX_PAGE_BYTES
        )
        try:
            return await self._client.send(request, parse_response)
        except RequestFailure as failure:
            status = failure.status or 0
            failure.fix = _CONFIG_ERROR_HINTS.get(
                status, "" if "timeout=" in failure.fix else failure.fix
            )
            error = self._client.create_error(failure)
        raise ConfigError(str(error)) if status in _CONFIG_ERROR_HINTS else error
