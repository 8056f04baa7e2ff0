"""`ChatModel`, and the client that calls its API."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from types import NoneType
from typing import Any, Literal, get_args
from urllib.parse import parse_qs, urlsplit

import attrs

from evalkit._utils.errors import ConfigError, ModelError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.redaction import Secrets, find_credentials
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    require_count,
    require_positive,
    require_text,
    require_type,
)
from evalkit.core.progress import get_turn_progress
from evalkit.core.replies import Reply
from evalkit.core.scope import pause_trial_timer, run_scope
from evalkit.http.responses import (
    MAX_REPLY_BYTES,
    MAX_STREAM_BYTES,
    SHAPE_ERRORS,
    HttpResponse,
    RequestFailure,
)
from evalkit.http.urls import (
    Auth,
    Transport,
    describe_transport,
    find_request_credentials,
    is_credential_name,
    redact_url,
    require_url,
    validate_headers,
    validate_httpx_options,
)
from evalkit.models import anthropic, openai_chat, openai_responses
from evalkit.models.content import require_user_attachments
from evalkit.models.invoke import DescribedModel
from evalkit.models.prices import Prices, Tokens, look_up_cost
from evalkit.models.protocol import ApiProtocol, Json, NativeMessage, read_response
from evalkit.models.providers import PROVIDERS, build_key_headers, is_openai_url
from evalkit.models.request import ModelMessage, ModelRequest
from evalkit.models.turn import ModelTurn
lazy from evalkit.fingerprints.agents import fingerprint_agent
lazy from evalkit.http.retries import RejectionTracker, RetryingClient
lazy from evalkit.http.transport import Request

type Api = Literal["openai", "openai-responses", "anthropic"]

_PROTOCOLS: dict[str, ApiProtocol] = {
    "openai": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic,
}
_encode_json = json.JSONEncoder(default=dict).encode
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_NOT_ACCEPTED_STATUSES = (429, 503, 529)
_SCHEMA, _STREAM_USAGE = "schema", "stream_options"

# Some servers answer 400 where OpenAI answers 401 or 404.
_INVALID_KEY_ERROR = re.compile(
    r"api.?key not valid|(invalid|incorrect|pass a valid) api.?key", re.I
)
_INVALID_MODEL_ERROR = re.compile(
    r"model_not_found|(invalid|unknown|not a valid) model|model not (found|exist)", re.I
)
_INVALID_OPTION_ERROR = re.compile(r"unsupported_(parameter|value)|unknown_parameter")
_PROMPT_ERROR = re.compile(r"content.?(filter|policy|manage)|context|too long|too many tok", re.I)
_SCHEMA_ERROR = re.compile(r"response_format|schema|output_config|grammar", re.I)
_RESPONSES_REQUIRED_ERROR = re.compile(r"v1/responses|responses api", re.I)
_RESPONSES_FIX = 'Pass api="openai-responses", or name the model openai-responses:NAME.'
_REQUEST_FIX = (
    "Every request so far got this error. Check api=, options= and the tools' schemas against "
    "the model's docs."
)
_RESERVED_OPTIONS = ("model", "messages", "input", "stream")
_CHAT_ONLY_MODEL = re.compile(r"-(search|audio)\b")


def _convert_options(value: Mapping[str, object] | None) -> dict[str, Any]:
    options = require_type("options", {} if value is None else to_json_value(value), dict)
    for name in options.keys() & _RESERVED_OPTIONS:
        raise ConfigError(f"options cannot hold {name!r}, which ChatModel sets. Remove it.")
    return options


def _convert_headers(value: Mapping[str, str] | None) -> dict[str, str]:
    return {} if value is None else validate_headers(value)


@frozen(repr=False)
class ChatModel(DescribedModel):
    """A model served through OpenAI's chat completions or Responses API, or Anthropic's Messages.

    Args:
        name: The model's name at its provider.
        api: The protocol. The default is Responses for OpenAI's own server, and chat completions
            for any other.
        base_url: The API's URL. The default is read from the environment on first use.
        api_key: The API key. The default is read from the provider's environment variable.
        stream: Whether to request an event stream. The reply is the same.
        options: Fields to add to each request body, such as `{"temperature": 0}`.
        headers: Headers to add to each request.
        prices: The prices from which the cost is computed.
        timeout: The timeout of each attempt, in seconds.
        retries: The maximum number of attempts after the first.
        auth: httpx authentication, used in place of a key from the environment.
        transport: An async httpx transport, used in place of the default. It is not closed.

    Raises:
        ConfigError: If an argument is invalid.
    """

    name: str
    api: Api | None = attrs.field(default=None, kw_only=True)
    base_url: str | None = attrs.field(default=None, kw_only=True)
    api_key: str | None = attrs.field(default=None, kw_only=True)
    stream: bool = attrs.field(default=False, kw_only=True)
    options: dict[str, Any] = attrs.field(
        default=None, converter=_convert_options, kw_only=True, hash=False
    )
    headers: dict[str, str] = attrs.field(
        default=None, converter=_convert_headers, kw_only=True, hash=False
    )
    prices: Prices | None = attrs.field(default=None, kw_only=True)
    timeout: float = attrs.field(default=300.0, kw_only=True)
    retries: int = attrs.field(default=5, kw_only=True)
    auth: Auth | None = attrs.field(default=None, kw_only=True, hash=False)
    transport: Transport | None = attrs.field(default=None, kw_only=True, hash=False)
    # Computed once, because a transport's state changes with use.
    _transport_digest: str | None = attrs.field(default=None, init=False, eq=False)
    # The optional request features that the server has rejected.
    _unsupported_features: set[str] = attrs.field(factory=set, init=False, eq=False)

    def __attrs_post_init__(self) -> None:
        require_text("A model's name", self.name)
        if self.api is not None and self.api not in get_args(Api.__value__):
            suggestion = format_suggestion(str(self.api), get_args(Api.__value__))
            raise ConfigError(f"There is no api {format_short_repr(self.api)}. {suggestion}")
        if self.base_url is not None:
            require_url("base_url", self.base_url)
        if not isinstance(self.api_key, (str, NoneType)):
            raise ConfigError(f"api_key must be a str, not a {type(self.api_key).__name__}.")
        if self.prices is not None:
            require_type("prices", self.prices, Prices, "Use ek.Prices(input=, output=).")
        require_type("stream", self.stream, bool)
        require_positive("timeout", self.timeout)
        require_count("retries", self.retries, minimum=0)
        validate_httpx_options(self.auth, self.transport)
        if self.transport is not None:
            digest = fingerprint_agent(describe_transport(self.transport))
            object.__setattr__(self, "_transport_digest", digest)

    def __fingerprint__(self) -> object:
        # Credentials are excluded, because a lock file is shared between machines.
        transport = () if self.transport is None else (type(self.transport).__qualname__,)
        return self.name, self.api or "openai", self.base_url, self.options, *transport

    def __repr__(self) -> str:
        base_url = f", base_url={redact_url(self.base_url)!r}" if self.base_url else ""
        api = f", api={self.api!r}" if self.api else ""
        return f"ChatModel({self.name!r}{api}{base_url})"

    async def __call__(self, request: ModelRequest) -> Reply:
        return await self.complete(request)

    async def complete(
        self, prompt: str | ModelRequest | Iterable[ModelMessage | Mapping[str, str]]
    ) -> Reply:
        """Send a prompt to the model.

        Args:
            prompt: Text, a request, or messages such as `{"role": "user", "content": "Hi"}`.

        Returns:
            The reply. The tool calls that the model requests are `pending`.

        Raises:
            ModelError: If the request fails after its retries.
        """
        reply, _ = await self.answer(_to_request(prompt))
        return reply

    async def answer(self, request: ModelRequest) -> tuple[Reply, Any]:
        """Return the reply to `request`, and the `ModelMessage.native` value for that reply."""
        scope = run_scope.get()
        client = scope.get_or_create(self, self._create_client) if scope else self._create_client()
        return await client.answer(request)

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that can affect a reply, as JSON data without credentials."""
        url = self._get_base_url()
        api, _ = self.select_api(url)
        options = Secrets(find_credentials(self.options)).scrub(self.options)
        settings = {"api": api, "base_url": redact_url(url), "options": options}
        # Any of these may still be a secret, so only their digest is returned.
        extras = [*self.headers.items(), *parse_qs(urlsplit(url).query).items()]
        if extras := sorted(pair for pair in extras if not is_credential_name(pair[0])):
            settings["extras"] = hashlib.sha256(ascii(extras).encode()).hexdigest()[:16]
        if self._transport_digest is not None:
            settings["transport"] = self._transport_digest
        return settings

    def list_credentials(self) -> list[str]:
        """Return the credentials in the constructor's arguments, for redaction."""
        request_credentials = find_request_credentials(self.base_url or "", self.headers)
        return [
            *filter(None, [self.api_key]),
            *request_credentials,
            *find_credentials(self.options),
        ]

    def select_api(self, base_url: str) -> tuple[Api, dict[str, Any]]:
        """Return the API to call at `base_url`, and `options` in that API's terms."""
        # OpenAI's newer models take tools only through Responses, which many other servers lack.
        if self.api is None and is_openai_url(base_url) and not _CHAT_ONLY_MODEL.search(self.name):
            options = openai_responses.translate_chat_options(self.options)
            if options is not None:
                return "openai-responses", options
        return self.api or "openai", self.options

    def _get_base_url(self) -> str:
        return (self.base_url or PROVIDERS[self.api or "openai"].get_base_url() or "").strip()

    def _create_client(self) -> _ModelClient:
        if (scope := run_scope.get()) is not None:
            for credential in self.list_credentials():
                scope.secrets.add_candidate(credential)
        try:
            with pause_trial_timer():  # The first use imports httpx.
                return _ModelClient(self, self._get_base_url(), self._unsupported_features)
        except ConfigError as error:  # From the environment, so it would fail every trial.
            message = f"The model {self.name} cannot be used. {error}"
            raise ModelError(message, status=400, fatal=True) from None


def parse_model(spec: str) -> ChatModel:
    """Return the model for `PROVIDER:NAME`, such as `ollama:qwen3:8b`."""
    prefix, _, name = (part.strip() for part in require_text("A model", spec).partition(":"))
    if not name or prefix not in PROVIDERS:
        raise ConfigError(
            f"A model is written PROVIDER:NAME, such as openai:gpt-6.2-sol, "
            f"not {format_short_repr(spec)}. The providers are {', '.join(PROVIDERS)}."
        )
    provider = PROVIDERS[prefix]
    api: Any = provider.api
    if prefix == api:
        return ChatModel(name, api=None if api == "openai" else api)
    if (base_url := provider.get_base_url()) is None:
        raise ConfigError(f"Set {provider.url_variable} to the URL that serves {spec}.")
    return ChatModel(name, api=api, base_url=base_url)


def _to_request(prompt: object) -> ModelRequest:
    if isinstance(prompt, ModelRequest):
        return prompt
    if isinstance(prompt, str):
        return ModelRequest((ModelMessage("user", prompt),))
    if isinstance(prompt, Iterable) and (messages := tuple(map(_to_message, prompt))):
        return ModelRequest(messages)
    raise ConfigError(f"A prompt is text or a list of messages, not {format_short_repr(prompt)}.")


def _to_message(value: object) -> ModelMessage:
    match value:
        case ModelMessage():
            return value
        case {"role": "system" | "user" | "assistant" as role, "content": str(text), **rest}:
            if not rest:
                return ModelMessage(role, text)
    raise ConfigError(
        'A message is an ek.ModelMessage or {"role": "system" | "user" | "assistant", '
        f'"content": text}}, not {format_short_repr(value)}.'
    )


class _ModelClient:
    """Calls one model for one run."""

    def __init__(self, model: ChatModel, base_url: str, unsupported_features: set[str]) -> None:
        self._model, self._unsupported_features = model, unsupported_features
        self._api, self._options = model.select_api(base_url)
        self._protocol = _PROTOCOLS[self._api]
        self._rejections = RejectionTracker()
        self._url = _build_endpoint_url(base_url, self._protocol.PATH)
        self._redacted_url = redact_url(self._url)
        key_headers: dict[str, str] = {}
        self._key_fix = "Check the credentials in headers=, auth= or base_url=."
        has_key = model.headers.keys() & _KEY_HEADERS or urlsplit(base_url).username or model.auth
        if model.api_key is not None or not has_key:
            key_headers, self._key_fix = build_key_headers(self._api, base_url, model.api_key)
        self._headers = validate_headers(
            {
                "content-type": "application/json",
                **self._protocol.HEADERS,
                **key_headers,
                **model.headers,
            }
        )
        self._client = RetryingClient(
            f"The model {model.name}",
            self._url,
            ModelError,
            retries=model.retries,
            can_resend=True,
            auth=model.auth,
            transport=model.transport,
        )
        self._client.register_credentials(self._url, self._headers)

    async def answer(self, request: ModelRequest) -> tuple[Reply, NativeMessage]:
        """Return the complete reply, continuing a turn that the provider pauses."""
        require_user_attachments(request.messages)
        turn = ModelTurn(request, self._options, self._compute_cost)
        await self._send(turn)
        try:
            while turn.can_continue:
                await self._send(turn)
        except BaseException:
            # The tools that the provider ran before the error or timeout stay in the ledger.
            progress = get_turn_progress()
            progress.record_step(turn.reply)
            for call in turn.reply.tool_calls or ():
                progress.record_call(object(), call)
            raise
        return turn.reply, turn.native

    async def _send(self, turn: ModelTurn) -> None:
        model, request = self._model, turn.get_next_request()
        max_bytes = MAX_STREAM_BYTES if model.stream else MAX_REPLY_BYTES
        omitted_features = set(self._unsupported_features)
        while True:
            body = _encode_json(self._build_body(request, omitted_features)).encode()
            outgoing = Request(self._url, self._headers, body, "POST", model.timeout, max_bytes)
            failures: list[RequestFailure] = []
            read = partial(self._read_response, turn, failures)
            try:
                with self._rejections.track_request():
                    await self._client.send(outgoing, read, failures.append)
            except RequestFailure as failure:
                if feature := self._find_unsupported_feature(failure, request, omitted_features):
                    omitted_features.add(feature)
                    continue
                if not any(message.attachments for message in request.messages):
                    # A model that rejects every image may still answer the other cases.
                    await self._mark_fatal(failure, body)
                error = self._client.create_error(failure)
                break
            # Only a successful request shows that the omitted features are unsupported.
            self._unsupported_features |= omitted_features
            return
        raise error

    async def _mark_fatal(self, failure: RequestFailure, body: bytes) -> None:
        """Set `trouble.fatal` and its advice if every other request would be rejected too."""
        if failure.is_fatal:
            return
        if (self._api, failure.status) == ("openai", 400) and _RESPONSES_REQUIRED_ERROR.search(
            failure.detail
        ):
            failure.is_fatal, failure.fix = True, _RESPONSES_FIX
        elif _INVALID_OPTION_ERROR.search(failure.detail) and not self._client.has_succeeded:
            failure.is_fatal, failure.fix = True, "Check options= against the model's docs."
        elif (
            failure.status in (400, 422)
            and not _PROMPT_ERROR.search(failure.detail)
            and await self._rejections.is_universal(failure.detail, body)
        ):
            failure.is_fatal, failure.fix = True, _REQUEST_FIX

    def _build_body(self, request: ModelRequest, omitted_features: set[str]) -> Json:
        model = self._model
        if _SCHEMA in omitted_features:
            request = attrs.evolve(request, schema=None)
        body = {"model": model.name, **self._protocol.build_body(request)}
        if model.stream:
            body["stream"] = True
            if self._api == "openai" and _STREAM_USAGE not in omitted_features:
                body[_STREAM_USAGE] = {"include_usage": True}
        for name, value in self._options.items():
            generated = body.get(name)
            if name == "tools" and generated:
                value = [*generated, *value]
            elif name in ("text", "output_config") and generated:
                value = {**value, **generated}
            body[name] = value
        return body

    def _find_unsupported_feature(
        self, failure: RequestFailure, request: ModelRequest, omitted_features: set[str]
    ) -> str | None:
        if failure.is_fatal or failure.status not in (400, 422, 500, 501):
            return None
        if (
            _STREAM_USAGE in failure.detail
            and _STREAM_USAGE not in omitted_features
            and self._model.stream
        ):
            return _STREAM_USAGE
        if request.schema is None or _SCHEMA in omitted_features:
            return None
        is_unexplained = failure.status != 500 and not _PROMPT_ERROR.search(failure.detail)
        return _SCHEMA if is_unexplained or _SCHEMA_ERROR.search(failure.detail) else None

    def _read_response(
        self, turn: ModelTurn, failures: list[RequestFailure], response: HttpResponse
    ) -> None:
        if response.status_code >= 300:
            raise self._classify_status(response)
        if any(not f.is_unsent and f.status not in _NOT_ACCEPTED_STATUSES for f in failures):
            turn.has_lost_response = True
        unknown_types: list[object] = []
        try:
            turn.add_completion(
                read_response(self._protocol, response, unknown_types), unknown_types
            )
        except SHAPE_ERRORS as error:
            raise RequestFailure(
                f"sent an answer that does not fit the {self._api} API",
                f"{type(error).__name__}: {error} in {response.text}",
                "Check api= and base_url=.",
            ) from None

    def _classify_status(self, response: HttpResponse) -> RequestFailure:
        failure = self._client.classify_status(response, self._key_fix)
        if failure.status == 400 and _INVALID_KEY_ERROR.search(failure.detail):
            failure.is_fatal, failure.fix = True, self._key_fix
        elif failure.status == 404 or (
            failure.status == 400 and _INVALID_MODEL_ERROR.search(failure.detail)
        ):
            failure.is_fatal, failure.fix = True, "Check the model's name, api= and base_url=."
        return failure

    def _compute_cost(self, tokens: Tokens) -> float | None:
        if prices := self._model.prices:
            return prices.compute_cost(tokens)
        return look_up_cost(self._redacted_url, self._model.name, tokens)


def _build_endpoint_url(base_url: str, path: str) -> str:
    """Append `path` to `base_url`, which may already end in `/v1` or in `path`."""
    parts = urlsplit(base_url)
    base = parts.path.rstrip("/").removesuffix(path)
    if path.startswith("/v1/"):
        base = base.removesuffix("/v1")
    return parts._replace(path=base + path).geturl()
