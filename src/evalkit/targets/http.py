"""A deployed agent or workflow, reached over HTTP, as a target."""

import asyncio
import inspect
import json
import os
import time
from annotationlib import Format
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import attrs
lazy from httpx import Cookies

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason, ServiceError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.threads import call_user_function
from evalkit._utils.validation import (
    format_short_repr,
    require_callable,
    require_count,
    require_positive,
    require_text,
    require_type,
)
from evalkit.core.capture import Gap
from evalkit.core.replies import Reply, to_reply
from evalkit.core.scope import RunScope, pause_trial_timer, run_scope
from evalkit.core.turns import Agent, Answer, Turn
from evalkit.http.responses import HttpResponse, RequestFailure
from evalkit.http.urls import (
    Auth,
    Transport,
    describe_transport,
    find_request_credentials,
    get_origin,
    is_url,
    redact_url,
    require_url,
    validate_headers,
    validate_httpx_options,
)
from evalkit.targets.delivery import DeliveryCheck
from evalkit.targets.http_contract import read_reply, write_turn
from evalkit.targets.target import Target
lazy from evalkit.http.retries import RetryingClient
lazy from evalkit.http.transport import Request, create_cookie_jar

BASE_URL_VARIABLE = "EVALKIT_BASE_URL"
_KEY_FIX = "Check the credentials in headers= or auth=."
_PROBE_TIMEOUT_SECONDS = 5.0
_MAX_PROBE_DELAY_SECONDS = 1.0


type Headers = Mapping[str, str] | Callable[[], Mapping[str, str]]
type WriteRequest = Callable[[Turn], object] | Callable[[Turn, Any], object]
type ReadResponse = Callable[[HttpResponse], Answer | Awaitable[Answer]]


@frozen(kw_only=True)
class HttpRequest:
    """The result of a `request=` function that sets more than the JSON body.

    Args:
        json: The body, or `None` for no body.
        method: The HTTP method.
        path: Path segments to append to the target's URL. Each is percent-encoded.
        params: Query parameters to add.
        headers: Headers to add.

    Raises:
        ConfigError: If `path` is a string, or has a segment that is empty, "." or "..".
    """

    json: object = None
    method: str = "POST"
    path: tuple[str, ...] | list[str] = ()
    params: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)

    def __attrs_post_init__(self) -> None:
        path: object = self.path
        if isinstance(path, str) or {"", ".", ".."}.intersection(self.path):
            raise ConfigError(
                f'path is a list of segments, like ["a", "b"], not {format_short_repr(path)}.'
            )


@frozen(repr=False)
class Service:
    """An HTTP target's settings, and its factory."""

    url: str
    headers: Headers
    request: Callable[..., object]
    request_takes_world: bool
    response: ReadResponse
    accept_status: frozenset[int]
    ready: str | None
    ready_timeout: float
    timeout: float | None
    retries: int
    idempotent: bool
    auth: Auth | None
    transport: Transport | None

    def __repr__(self) -> str:
        return f"<service at {redact_url(self.url)}>"

    def describe_agent(self) -> dict[str, object]:
        """Return the settings that a run stores. The objects under `code` are fingerprinted."""
        base_url = os.environ.get(BASE_URL_VARIABLE, "").strip()
        base_url = base_url if is_url(base_url) else ""
        headers = {} if callable(self.headers) else self.headers
        credentials = {
            *find_request_credentials(self.url, headers),
            *find_request_credentials(base_url, {}),
        }
        query = f"{urlsplit(self.url).query}&{urlsplit(base_url).query}"
        # A header or a query parameter may select the agent. Only their digest is stored.
        parameters = [
            (name, value)
            for name, value in sorted([*headers.items(), *parse_qsl(query)])
            if not any(credential and credential in value for credential in credentials)
        ]
        transport = [] if self.transport is None else [describe_transport(self.transport)]
        return {
            "url": redact_url(self.url),
            BASE_URL_VARIABLE: redact_url(base_url),
            "code": [self.request, self.response, parameters, *transport],
        }

    async def __call__(self, world: object = None) -> Agent:
        scope = run_scope.get() or RunScope()
        with pause_trial_timer():  # The first use imports httpx.
            connection = scope.get_or_create(
                (Service, id(self)), partial(_ServiceConnection, self, scope)
            )
        if callable(self.headers):
            headers = validate_headers(await call_user_function(self.headers))
        else:
            headers = dict(self.headers)
        connection.client.register_credentials(connection.url, headers)
        if self.ready is not None:
            await connection.wait_until_ready(self.ready, headers)
        return _HttpAgent(connection, headers, world)


def http_target(
    url: str,
    *,
    headers: Headers | None = None,
    request: WriteRequest = write_turn,
    response: ReadResponse = read_reply,
    accept_status: Iterable[int] = (),
    ready: str | None = None,
    ready_timeout: float = 30.0,
    timeout: float | None = None,
    retries: int = 5,
    idempotent: bool = False,
    auth: Auth | None = None,
    transport: Transport | None = None,
    name: str | None = None,
    tools: Iterable[str] | None = None,
) -> Target:
    """Create a target for the agent that is served at `url`.

    A turn is resent only after a connection failure or a 429. After a 429, its tool calls,
    delegations and usage are partial unless `idempotent` is set.

    Args:
        url: The endpoint. `EVALKIT_BASE_URL` replaces its scheme and host.
        headers: Headers for each request, or a function that returns them for each trial.
        request: Converts a turn, and the case's world if it takes a second argument, to JSON data,
            an `HttpRequest`, or `None` to send nothing.
        response: Converts an accepted response to the agent's answer.
        accept_status: Statuses other than 2xx to pass to `response`.
        ready: A path to poll before the first trial, until it returns 2xx.
        ready_timeout: The timeout for polling `ready`, in seconds.
        timeout: The timeout of one turn, in seconds. The case's timeout also applies.
        retries: The maximum number of attempts after the first.
        idempotent: Declares that a turn which is sent twice has the effects of one, all of which
            the final response reports.
        auth: httpx authentication, applied to each request.
        transport: An async httpx transport, used in place of the default. It is not closed.
        name: The target's name. The default is the host and path.
        tools: The names of the agent's tools, as for `Target`.

    Returns:
        The target.

    Raises:
        ConfigError: If an argument is invalid.
    """
    if not require_text("url", url).startswith("/"):
        url = require_url("url", url)
    if ready is not None and not require_text("ready", ready).startswith("/"):
        raise ConfigError(f"ready must be a path such as /health, not {format_short_repr(ready)}.")
    require_callable("request", request)
    require_callable("response", response)
    validate_httpx_options(auth, transport)
    service = Service(
        url,
        headers if callable(headers) else validate_headers({} if headers is None else headers),
        request,
        _has_world_parameter(request),
        response,
        frozenset(require_count("Each of accept_status", status) for status in accept_status),
        ready,
        require_positive("ready_timeout", ready_timeout),
        None if timeout is None else require_positive("timeout", timeout),
        require_count("retries", retries, minimum=0),
        require_type("idempotent", idempotent, bool),
        auth,
        transport,
    )
    return Target(name or _get_default_name(url), service, tools=tools)


def _get_default_name(url: str) -> str:
    """Return the host that is actually called and the path, so that reports name that host."""
    base = os.environ.get(BASE_URL_VARIABLE, "").strip()
    return urlsplit(redact_url(base if is_url(base) else url)).netloc + urlsplit(url).path


def _has_world_parameter(request: WriteRequest) -> bool:
    """Return whether `request` takes the world. `lambda turn, key=key: ...` does not."""
    second_parameters = list(
        inspect.signature(request, annotation_format=Format.FORWARDREF).parameters.values()
    )[1:2]
    return any(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        and (p.default is p.empty or p.name == "world")
        for p in second_parameters
    )


class _ServiceConnection:
    """The client and readiness state of a service, shared by the trials of one run."""

    def __init__(self, service: Service, scope: RunScope) -> None:
        self.service, self._scope = service, scope
        self.url = _apply_base_url(service.url, scope)
        self.client = RetryingClient(
            "The service",
            self.url,
            ServiceError,
            retries=service.retries,
            can_resend=False,
            auth=service.auth,
            transport=service.transport,
        )
        self._probe_lock = asyncio.Lock()
        self._has_probed = False
        self._probe_failure: RequestFailure | None = None

    async def wait_until_ready(self, path: str, headers: dict[str, str]) -> None:
        with pause_trial_timer():
            async with self._probe_lock:
                if not self._has_probed:
                    self._probe_failure = await self._poll_readiness(path, headers)
                    self._has_probed = True
        if self._probe_failure is not None:
            raise self.create_not_ready_error(self._probe_failure)

    def create_not_ready_error(self, failure: RequestFailure) -> GradingRefused:
        cause = self.client.create_error(attrs.evolve(failure, is_fatal=True))
        refusal = GradingRefused(RefusalReason.NEVER_READY, str(cause))
        refusal.__cause__ = cause
        return refusal

    async def _poll_readiness(self, path: str, headers: dict[str, str]) -> RequestFailure | None:
        original, ready = urlsplit(self.service.url), urlsplit(path)
        url = _apply_base_url(
            original._replace(path=ready.path, query=ready.query).geturl(), self._scope
        )
        seconds = self.service.ready_timeout
        deadline, delay = time.monotonic() + seconds, 0.05
        request = Request(url, headers, method="GET", timeout=min(seconds, _PROBE_TIMEOUT_SECONDS))
        while True:
            try:
                response = await self.client.send_once(request)
            except RequestFailure as error:
                failure = error
            else:
                if response.status_code < 300:
                    return None
                failure = self.client.classify_status(response, _KEY_FIX)
            # A router answers 404 until the service behind it has registered.
            if failure.is_fatal and failure.status != 404:
                return attrs.evolve(
                    failure, summary=f"was asked for {ready.path} and {failure.summary}"
                )
            if time.monotonic() + delay > deadline:
                summary = f"was not ready within {seconds:g} s; {ready.path} {failure.summary}"
                fix = "Start the service, or raise ready_timeout=."
                return RequestFailure(summary, failure.detail, fix)
            self._scope.notify(f"Waiting for {redact_url(url)} to be ready")
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MAX_PROBE_DELAY_SECONDS)


def _apply_base_url(url: str, scope: RunScope) -> str:
    """Return `url` rebased on EVALKIT_BASE_URL, if that is set."""
    base, original = os.environ.get(BASE_URL_VARIABLE, "").strip(), urlsplit(url)
    if not base and original.netloc:
        return url
    try:
        parts = urlsplit(
            require_url(f"For the target at {redact_url(url)}, {BASE_URL_VARIABLE}", base)
        )
    except ConfigError as error:
        raise ServiceError(str(error), status=400, fatal=True) from None
    if original.netloc and scope.get_or_create(
        BASE_URL_VARIABLE, partial(get_origin, url)
    ) != get_origin(url):
        raise ServiceError(
            f"{BASE_URL_VARIABLE} would send targets at two hosts to the same one. "
            "Unset it, or run them one at a time.",
            status=400,
            fatal=True,
        )
    prefix = parts.path.rstrip("/")
    path = original.path if f"{original.path}/".startswith(f"{prefix}/") else prefix + original.path
    query = "&".join(filter(None, [original.query, parts.query]))
    return parts._replace(path=path, query=query).geturl()


class _HttpAgent:
    """The agent for one trial. Each conversation has its own cookie jar."""

    def __init__(
        self, connection: _ServiceConnection, headers: dict[str, str], world: object
    ) -> None:
        self._connection, self._headers, self._world = connection, headers, world
        self._cookie_jars: defaultdict[str, Cookies] = defaultdict(create_cookie_jar)
        self._conversation_ids: set[str] = set()

    async def __call__(self, turn: Turn) -> Answer:
        connection, service = self._connection, self._connection.service
        delivery = DeliveryCheck(
            turn, turn.conversation.id not in self._conversation_ids, "request="
        )
        self._conversation_ids.add(turn.conversation.id)
        args = (delivery.turn, self._world) if service.request_takes_world else (delivery.turn,)
        payload = await _call_function(service.request, *args)
        delivery.verify(payload)
        if payload is None:
            return None
        outgoing = self._build_request(payload, self._cookie_jars[turn.conversation.id])
        try:
            response = await connection.client.send(outgoing, self._require_accepted_status)
            answer: Answer = await _call_function(service.response, response)
        except RequestFailure as failure:
            is_unreachable = failure.is_unsent and not connection.client.has_succeeded
            error = (
                connection.create_not_ready_error(failure)
                if is_unreachable
                else connection.client.create_error(failure)
            )
        else:
            if len(outgoing.statuses) > 1 and not service.idempotent:
                return _mark_resent(answer, turn, outgoing.statuses[0])
            return answer
        raise error

    def _build_request(self, payload: object, cookies: Cookies) -> Request:
        url, headers, method, data = self._connection.url, self._headers, "POST", payload
        if isinstance(payload, HttpRequest):
            url, method, data = _extend_url(url, payload), payload.method, payload.json
            headers = headers | validate_headers(payload.headers)
            self._connection.client.register_credentials(url, headers)
        body = None
        if data is not None:
            body = json.dumps(to_json_value(data)).encode()
            headers = {"content-type": "application/json", **headers}
        return Request(
            url, headers, body, method, self._connection.service.timeout, cookies=cookies
        )

    def _require_accepted_status(self, response: HttpResponse) -> HttpResponse:
        status = response.status_code
        if status >= 300 and status not in self._connection.service.accept_status:
            raise self._connection.client.classify_status(response, _KEY_FIX)
        return response


def _mark_resent(answer: Answer, turn: Turn, status: int) -> Reply | None:
    """Add gaps, because the service may have acted on the attempt that returned `status`."""
    if answer is None and turn.addressed:
        return None
    reply = Reply() if answer is None else to_reply(answer)
    reason = (
        f"the turn was sent again after a {status}, and the service may already have acted; "
        "if it cannot have, pass http_target(idempotent=True)"
    )
    gaps = [Gap(kind, reason) for kind in ("tool_calls", "delegations", "usage")]
    return attrs.evolve(reply, gaps=(*reply.gaps, *gaps))


async def _call_function(function: Any, *args: object) -> Any:
    """Call `function`, on a thread if it is the user's and may block."""
    if function in (write_turn, read_reply):
        return function(*args)
    return await call_user_function(function, *args)


def _extend_url(url: str, payload: HttpRequest) -> str:
    parts = urlsplit(url)
    path = parts.path
    if payload.path:
        path = "/".join([path.rstrip("/"), *(quote(segment, safe="") for segment in payload.path)])
    query = "&".join(filter(None, [parts.query, urlencode(payload.params)]))
    return parts._replace(path=path, query=query).geturl()
