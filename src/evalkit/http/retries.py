"""The HTTP client of models, services and datasets: retries, rate limits and redaction."""

import asyncio
import logging
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz

import attrs

from evalkit._utils.errors import ServiceError
from evalkit._utils.redaction import Secrets
from evalkit._utils.text import escape_unprintable, format_count, truncate_text
from evalkit.core.scope import RunScope, pause_trial_timer, run_scope
from evalkit.http.responses import HttpResponse, RequestFailure, extract_error_text
from evalkit.http.transport import Request, send_request
from evalkit.http.urls import Auth, Transport, find_request_credentials, get_origin, redact_url

_logger = logging.getLogger(__name__)

INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 300.0
# While other requests to a server succeed, a 429 counts against this limit, not against `retries`.
MAX_THROTTLED_RETRIES = 20
# A server that has never responded is more likely to have a wrong URL than to be restarting.
_FIRST_CONTACT_RETRIES = 2
_MIN_SECRET_LENGTH = 4
_MAX_SINGLE_USE_CREDENTIALS = 100

_NO_CREDIT_ERROR = re.compile(r"insufficient_quota|credit balance is too low", re.I)
# Moderation and firewalls answer 403 to one prompt, and let the next through.
_CONTENT_ERROR = re.compile(r"moderat|flagged|content.?(filter|policy)|guardrail", re.I)

# A separate generator: a user's seed must not synchronize the workers, nor be advanced by them.
_draw_jitter = random.Random().uniform


@attrs.define
class _RateLimitState:
    """A run's rate-limit state for one origin. `paused_until` is a `time.monotonic` value."""

    paused_until: float = 0.0
    success_count: int = 0
    consecutive_429_count: int = 0

    def pause_requests(self, delay: float, *, is_requested: bool) -> None:
        """Pause all requests to the origin after a 429.

        A delay that the server did not request starts short, and grows while no request succeeds.
        Otherwise a server that rejects a random fraction of its requests would stall the run.
        """
        if not is_requested:
            delay = min(delay, _compute_backoff(self.consecutive_429_count) / 10)
        self.consecutive_429_count += 1
        self.paused_until = max(self.paused_until, time.monotonic() + delay)


@attrs.define
class _RequestSchedule:
    next_start_time: float = 0.0


class RetryingClient:
    """Sends one run's requests to one URL.

    Args:
        server_name: The subject of error messages, such as "The service".
        error_type: The class of the errors that `create_error` returns.
        can_resend: Whether to retry a request that the server may have processed. If false, only
            a connection failure or a 429 is retried.
    """

    def __init__(
        self,
        server_name: str,
        url: str,
        error_type: type[ServiceError],
        *,
        retries: int,
        can_resend: bool,
        auth: Auth | None = None,
        transport: Transport | None = None,
    ) -> None:
        self._server_name = f"{server_name} at {redact_url(url)}"
        self._error_type, self._retries, self._can_resend = error_type, retries, can_resend
        self._auth, self._transport = auth, transport
        self._auth_credentials: set[str] = set()
        self._scope = run_scope.get() or RunScope()
        self._rate_limit = self._scope.get_or_create(
            (_RateLimitState, get_origin(url)), _RateLimitState
        )
        self._schedule = self._scope.get_or_create(_RequestSchedule, _RequestSchedule)
        self._secrets = Secrets()

    @property
    def has_succeeded(self) -> bool:
        return self._rate_limit.success_count > 0

    def register_credentials(self, url: str, headers: Mapping[str, str]) -> None:
        """Redact the credentials in `url` and `headers` from messages and from stored data."""
        for credential in find_request_credentials(url, headers):
            self._register_credential(credential)

    def _register_credential(self, credential: str) -> None:
        self._scope.secrets.add_candidate(credential)
        if len(credential) >= _MIN_SECRET_LENGTH:
            self._secrets.add(credential)

    async def send_once(self, request: Request) -> HttpResponse:
        """Send `request` with no retry or rate limit, and register the credentials of `auth`."""
        content = None
        try:
            response = await send_request(request, self._auth, self._transport)
            content = response.content
            return response
        finally:
            # A flow that signs each request would grow the secrets without bound. Past a limit,
            # a value is registered only if it is reused or may have been echoed.
            for credential in request.auth_credentials:
                if (
                    len(self._auth_credentials) < _MAX_SINGLE_USE_CREDENTIALS
                    or credential in self._auth_credentials
                    or content is None
                    or Secrets([credential]).find(content.decode(errors="replace"))
                ):
                    self._register_credential(credential)
                self._auth_credentials.add(credential)
            request.auth_credentials.clear()

    async def send[T](
        self,
        request: Request,
        read_response: Callable[[HttpResponse], T],
        on_retry: Callable[[RequestFailure], None] = lambda _failure: None,
    ) -> T:
        """Send `request` until `read_response` accepts a response, and return its result.

        `on_retry` receives the failure of each attempt that is retried.

        Raises:
            RequestFailure: The failure of the last attempt, to be passed to `create_error`.
        """
        rate_limit = self._rate_limit
        retry_count = throttled_count = 0
        previous_success_count = rate_limit.success_count
        while True:
            if self._scope.requests_per_minute or rate_limit.paused_until > time.monotonic():
                await self._wait_for_rate_limit()
            try:
                result = read_response(await self.send_once(request))
            except RequestFailure as failure:
                has_other_success, previous_success_count = (
                    rate_limit.success_count > previous_success_count,
                    rate_limit.success_count,
                )
                is_throttled = failure.status == 429 and has_other_success
                is_throttled = is_throttled and throttled_count < MAX_THROTTLED_RETRIES
                if (0 if is_throttled else retry_count) >= self._get_retry_limit(failure):
                    failure.is_fatal |= failure.is_unsent and not has_other_success
                    if retry_count + throttled_count:
                        failure.summary += (
                            f" ({format_count(retry_count + throttled_count + 1, 'attempt')})"
                        )
                    raise
                on_retry(failure)
                delay = self._schedule_retry(failure, retry_count, is_throttled)
            else:
                rate_limit.success_count += 1
                rate_limit.consecutive_429_count = 0
                return result
            throttled_count += is_throttled
            retry_count += not is_throttled
            with pause_trial_timer():
                await asyncio.sleep(delay)

    def create_error(self, failure: RequestFailure) -> ServiceError:
        """Return a redacted error. Raise it outside the `except` block, so it has no context."""
        detail = self._scope.secrets.redact(self._secrets.redact(failure.detail))
        detail = escape_unprintable(" ".join(truncate_text(detail, 600).split())).removesuffix(".")
        message = (
            f"{self._server_name} {failure.summary}{': ' if detail else ''}{detail}. {failure.fix}"
        )
        return self._error_type(message.strip(), status=failure.status, fatal=failure.is_fatal)

    def classify_status(self, response: HttpResponse, key_fix: str) -> RequestFailure:
        """Return the failure for an error status. `key_fix` is the advice for a rejected key."""
        status = response.status_code
        try:
            detail = extract_error_text(response.json())
        except RequestFailure:
            detail = response.text
        failure = RequestFailure(f"answered {status}", detail, status=status)
        should_retry = response.headers.get("X-Should-Retry", "").strip().lower()
        if status == 402 or _NO_CREDIT_ERROR.search(detail):
            failure.is_fatal, failure.fix = True, "Add credit to the account, then resume the run."
        elif should_retry == "true" or _is_transient(status):
            failure.is_transient = should_retry != "false"
            failure.retry_after = _parse_retry_after(response.headers)
            if (failure.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
                failure.is_fatal = status == 429
                failure.is_transient = False
                failure.fix = f"It asks for a wait of {failure.retry_after:,.0f} s. Try again then."
        elif status in (401, 407) or (status == 403 and not _CONTENT_ERROR.search(detail)):
            failure.is_fatal, failure.fix = status != 403 or not self.has_succeeded, key_fix
        elif status in (404, 405):
            failure.is_fatal, failure.fix = not self.has_succeeded, "Check the URL."
        elif status < 400:
            failure.detail = f"a redirect to {response.headers.get('Location', '').split('?')[0]}"
            failure.is_fatal = not self.has_succeeded
            failure.fix = "Redirects are not followed. Pass the final URL."
        return failure

    def _get_retry_limit(self, failure: RequestFailure) -> int:
        is_safe = self._can_resend or failure.is_unsent or failure.status == 429
        if failure.is_fatal or not (failure.is_transient and is_safe):
            return 0
        if failure.is_unsent and not self.has_succeeded:
            return min(self._retries, _FIRST_CONTACT_RETRIES)
        return self._retries

    def _schedule_retry(
        self, failure: RequestFailure, retry_count: int, is_throttled: bool
    ) -> float:
        """Report a retry, pause all requests after a 429, and return the delay in seconds."""
        delay = failure.retry_after
        if delay is None:
            delay = _compute_backoff(retry_count) * _draw_jitter(0.5, 1)
        if failure.status == 429:
            self._rate_limit.pause_requests(delay, is_requested=failure.retry_after is not None)
        attempt = (
            "retry"
            if is_throttled
            else f"retry {retry_count + 1} of {self._get_retry_limit(failure)}"
        )
        notice = f"{self._server_name} {failure.summary}; {attempt} in {delay:.1f} s"
        _logger.info("%s", notice)
        self._scope.notify(notice)
        return delay * _draw_jitter(1, 1.1)

    async def _wait_for_rate_limit(self) -> None:
        rate_limit, schedule, rate = (
            self._rate_limit,
            self._schedule,
            self._scope.requests_per_minute,
        )
        with pause_trial_timer():
            while True:
                if (pause := rate_limit.paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause * _draw_jitter(1, 1.25))
                    continue
                if rate:
                    now = time.monotonic()
                    start_time = max(now, schedule.next_start_time)
                    schedule.next_start_time = start_time + 60 / rate
                    await asyncio.sleep(start_time - now)
                if rate_limit.paused_until <= time.monotonic():
                    return


def _is_transient(status: int) -> bool:
    return status in (408, 409, 429) or (status >= 500 and status != 501)


def _compute_backoff(failure_count: int) -> float:
    return min(INITIAL_BACKOFF_SECONDS * 2.0 ** min(failure_count, 16), MAX_BACKOFF_SECONDS)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the requested delay in seconds, from a number, a date or OpenAI's milliseconds."""
    for name, units_per_second in (("Retry-After-Ms", 1000), ("Retry-After", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) / units_per_second
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except ValueError, OverflowError:
        return None


_MIN_DISTINCT_REQUESTS = 3
# More are needed if they are identical, as the repeats of one faulty case are.
_MIN_REQUESTS = 10
_POLL_SECONDS = 0.01
_WORD = re.compile(r"\w+")


class RejectionTracker:
    """Counts one model's rejected requests, until its first successful one."""

    def __init__(self) -> None:
        self._in_flight_count = 0
        self._has_succeeded = False
        self._bodies_by_message: defaultdict[str, list[int]] = defaultdict(list)

    @contextmanager
    def track_request(self) -> Iterator[None]:
        self._in_flight_count += 1
        try:
            yield
            self._has_succeeded = True
        finally:
            self._in_flight_count -= 1

    async def is_universal(self, message: str, body: bytes) -> bool:
        """Record that `body` was rejected, and return whether every request gets `message`."""
        if self._has_succeeded:
            return False
        # Words with digits, such as request ids, differ between two reports of one error.
        bodies = self._bodies_by_message[" ".join(filter(str.isalpha, _WORD.findall(message)))]
        bodies.append(hash(body))
        if len(bodies) < _MIN_REQUESTS and len(set(bodies)) < _MIN_DISTINCT_REQUESTS:
            return False
        # A rejection arrives sooner than a completion. The other requests may be on other event
        # loops, which an asyncio.Event cannot span.
        with pause_trial_timer():
            while self._in_flight_count and not self._has_succeeded:
                await asyncio.sleep(_POLL_SECONDS)
        return not self._has_succeeded
