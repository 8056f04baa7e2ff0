"""A Pydantic AI model as a `Model`."""

import asyncio
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic_ai import ModelHTTPError, ToolDefinition
from pydantic_ai.direct import model_request
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition

from evalkit._utils.errors import ModelError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.redaction import Secrets, find_credentials
from evalkit.core.capture import Gap
from evalkit.core.messages import parse_arguments
from evalkit.core.reasoning import split_reasoning
from evalkit.core.replies import Reply, Usage
from evalkit.core.scope import get_secrets
from evalkit.core.text_calls import has_unparsed_call
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.fingerprints.agents import fingerprint_agent
from evalkit.http.urls import redact_url
from evalkit.models.invoke import DescribedModel
from evalkit.models.pydantic_messages import list_attachments, list_texts, write_messages
from evalkit.models.request import ModelRequest

_KNOWN_PARTS = (
    *("text", "speech", "file", "thinking", "compaction"),
    *("tool-call", "builtin-tool-call", "builtin-tool-return"),
)
_FATAL_STATUSES = (401, 404)


class PydanticAIModel(DescribedModel):
    """Sends each request directly to `model`, with no agent. Retries are its provider's."""

    def __init__(self, model: Any) -> None:
        self.model, self.name = model, model.model_name
        # Without a URL the name does not identify it: it may be a function, or a list of models.
        self._digest = None if model.base_url else fingerprint_agent(model)

    def __fingerprint__(self) -> object:
        return self.name, self.model.system

    def get_settings(self) -> dict[str, Any]:
        options = to_json_value(self.model.settings or {})
        settings = {
            "api": f"pydantic-ai:{self.model.system}",
            "base_url": redact_url(str(self.model.base_url or "")),
            "options": Secrets(find_credentials(options)).scrub(options),
        }
        return settings if self._digest is None else settings | {"model": self._digest}

    def list_credentials(self) -> list[str]:
        key = getattr(getattr(self.model.provider, "client", None), "api_key", None)
        keys = [key] if isinstance(key, str) else []
        return [*keys, *find_credentials(to_json_value(self.model.settings or {}))]

    async def __call__(self, request: ModelRequest) -> Reply:
        reply, _ = await self.answer(request)
        return reply

    async def answer(self, request: ModelRequest) -> tuple[Reply, Any]:
        for credential in self.list_credentials():
            get_secrets().add_candidate(credential)
        try:
            coroutine = model_request(
                self.model,
                write_messages(request.messages),
                model_request_parameters=self._build_parameters(request),
            )
            future = asyncio.run_coroutine_threadsafe(coroutine, _get_shared_loop())
            response = await asyncio.wrap_future(future)
        except Exception as error:
            status = error.status_code if isinstance(error, ModelHTTPError) else None
            message = f"The model {self.name} raised {type(error).__name__}: {error}"
            raise ModelError(
                get_secrets().redact(message), status=status, fatal=status in _FATAL_STATUSES
            ) from error
        return _read_response(response, request), response

    def _build_parameters(self, request: ModelRequest) -> ModelRequestParameters:
        tools = [
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=dict(tool.parameters),
            )
            for tool in request.tools
        ]
        # The prompt also describes the answer, so a model without structured output needs none.
        if request.schema is None or not self.model.profile.get("supports_json_schema_output"):
            return ModelRequestParameters(function_tools=tools)
        output = OutputObjectDefinition(dict(request.schema), name="answer")
        return ModelRequestParameters(
            function_tools=tools, output_mode="native", output_object=output
        )


@cache
def _get_shared_loop() -> asyncio.AbstractEventLoop:
    """Return a loop that outlives each run's, since a model's connections are bound to one."""
    loop = asyncio.new_event_loop()

    def run_loop() -> None:
        while True:
            with suppress(SystemExit):  # It also reaches the caller, through the request's future.
                loop.run_forever()

    threading.Thread(target=run_loop, name="evalkit-pydantic-ai", daemon=True).start()
    return loop


def _read_response(response: Any, request: ModelRequest) -> Reply:
    *interim, answer = list_texts(response) or [""]
    text, inline_reasoning = split_reasoning(answer)
    calls = _list_calls(response)
    gaps = [
        Gap(kind, f"the reply has a part of kind {part.part_kind!r}, which evalkit cannot read")
        for part in response.parts
        if part.part_kind not in _KNOWN_PARTS
        for kind in ("text", "tool_calls")
    ]
    if request.tools and has_unparsed_call(text, [tool.name for tool in request.tools]):
        gaps.append(Gap("tool_calls", "the server did not parse a call, and returned it as text"))
    if response.finish_reason == "tool_call" and not calls:
        gaps.append(Gap("tool_calls", "the stop reason is tool_call, with no call"))
    return Reply(
        text,
        tool_calls=calls,
        usage=_read_usage(response),
        interim=[*filter(str.strip, interim)],
        reasoning="\n\n".join(filter(None, [response.thinking, inline_reasoning])),
        refused=response.finish_reason == "content_filter",
        cut_off=response.finish_reason in ("length", "error") or response.state != "complete",
        gaps=gaps,
        attachments=list_attachments(response),
    )


def _list_calls(response: Any) -> list[ToolCall]:
    """Return the calls that the provider ran, and then those that the client is to run."""
    results = {p.tool_call_id: p for p in response.parts if p.part_kind == "builtin-tool-return"}
    provider_calls = [
        _read_provider_call(part, results.get(part.tool_call_id))
        for part in response.parts
        if part.part_kind == "builtin-tool-call"
    ]
    return provider_calls + [
        ToolCall(
            part.tool_name,
            parse_arguments(part.args),
            status=CallStatus.PENDING,
            id=part.tool_call_id,
            batch=1 if provider_calls else 0,
        )
        for part in response.tool_calls
    ]


def _read_provider_call(part: Any, result: Any) -> ToolCall:
    name, arguments = part.tool_name, parse_arguments(part.args)
    if result is None:
        return ToolCall(name, arguments, status=CallStatus.DENIED, may_have_run=True, batch=0)
    status = CallStatus.EXECUTED if result.outcome == "success" else CallStatus.FAILED
    return ToolCall(name, arguments, status=status, result=result.content, batch=0)


def _read_usage(response: Any) -> Usage | None:
    attempts = [attempt.usage for attempt in response.failed_attempts or () if attempt.usage]
    usages = [*attempts, response.usage]
    # No prompt is empty: a provider that does not count leaves zeros.
    if not response.usage.input_tokens or any(usage.unmeasured_requests for usage in usages):
        return None
    costs = [*(usage.cost for usage in attempts), _get_cost(response)]
    return Usage.total(
        Usage(usage.input_tokens, usage.output_tokens, None if cost is None else float(cost))
        for usage, cost in zip(usages, costs, strict=True)
    )


def _get_cost(response: Any) -> Any:
    if response.usage.cost is None and response.model_name:
        with suppress(LookupError, ValueError):  # The price list lacks the model.
            return response.cost().total_price
    return response.usage.cost
