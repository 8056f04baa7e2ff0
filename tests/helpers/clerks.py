"""One scripted shop clerk, built as each kind of target.

The last line of a message is a plan, such as `look_up 7, refund 7; look_up 8`. A comma joins calls
that are issued together, and a semicolon starts the next step. Then the clerk reports the results.
To any other message it answers with all that it has heard. As some real models do, it numbers the
calls of every step from 0.
"""

import json
import re
from contextlib import contextmanager

import evalkit as ek
from helpers.protocols import ModelOutput
from helpers.servers import Server

USAGE = (10, 2)


def generate_output(transcript):
    """Return the `ModelOutput` for (role, text) pairs. A role is `user`, `tool` or `assistant`."""
    heard = [text for role, text in transcript if role == "user"]
    since = transcript[max(i for i, (role, _) in enumerate(transcript) if role == "user") :]
    results = [str(text) for role, text in since if role == "tool"]
    plan = heard[-1].splitlines()[-1]
    if plan == "crash":
        raise RuntimeError("The model broke.")
    if not re.fullmatch(r"(\w+ [^,;]*\d[,;]? ?)+", plan):
        return ModelOutput(
            f"Heard: {' / '.join(heard)}", usage=None if plan == "uncounted" else USAGE
        )
    done = 0
    for step in plan.split("; "):
        calls = [call.split(" ", 1) for call in step.split(", ")]
        if done == len(results):
            calls = [(name, {"order": order}, f"c{n}") for n, (name, order) in enumerate(calls)]
            return ModelOutput("One moment.", calls, usage=USAGE)
        done += len(calls)
    return ModelOutput(f"Results: {' / '.join(results)}", usage=USAGE)


def create_shop_tools(ran):
    """`ran` is the truth: every call whose body was entered."""

    def look_up(order: str) -> str:
        """Give an order's total."""
        ran.append(f"look_up {order}")
        if order == "0":
            raise LookupError("No such order.")
        return f"{order} costs 30"

    def refund(order: str) -> str:
        """Pay an order back."""
        ran.append(f"refund {order}")
        return f"{order} refunded"

    return look_up, refund


def create_pydantic_model(policy=generate_output):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    class Model(FunctionModel):
        async def request(self, messages, *_):
            roles = {"user-prompt": "user", "tool-return": "tool", "retry-prompt": "tool"}
            parts = [part for message in messages for part in message.parts]
            says = policy([(roles[p.part_kind], p.content) for p in parts if p.part_kind in roles])
            read, written = says.usage or (0, 0)
            return ModelResponse(
                [TextPart(says.text), *(ToolCallPart(*call) for call in says.calls)],
                usage=RequestUsage(input_tokens=read, output_tokens=written),
                finish_reason="length" if says.cut_off else None,
            )

    return Model(policy, model_name="clerk-1")


def create_pydantic_clerk(ran, **options):
    from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, Tool

    look_up, refund = create_shop_tools(ran)

    def retrying(order: str) -> str:
        try:
            return look_up(order)
        except LookupError as error:
            raise ModelRetry(str(error)) from error

    tools = [Tool(retrying, name="look_up"), Tool(refund, requires_approval=True)]
    return Agent(
        create_pydantic_model(), tools=tools, output_type=[str, DeferredToolRequests], **options
    )


def create_openai_model(policy=generate_output):
    from agents import Model, ModelResponse, Usage
    from openai.types import responses

    class Scripted(Model):
        count = 0

        async def get_response(self, system_instructions, input, *args, **kwargs):
            pairs = [
                ("tool", item["output"])
                if "output" in item
                else (item.get("role"), item.get("content"))
                for item in input
            ]
            says = policy(pairs)
            Scripted.count += 1
            text = responses.ResponseOutputText(type="output_text", text=says.text, annotations=[])
            message = responses.ResponseOutputMessage(
                id=f"m{self.count}",
                type="message",
                role="assistant",
                status="completed",
                content=[text],
            )
            # The SDK itself refuses an id that comes twice.
            calls = [
                responses.ResponseFunctionToolCall(
                    type="function_call",
                    name=name,
                    arguments=given if isinstance(given, str) else json.dumps(given),
                    call_id=f"{id}-{self.count}",
                )
                for name, given, id in says.calls
            ]
            read, written = says.usage or (0, 0)
            usage = Usage(requests=1, input_tokens=read, output_tokens=written)
            return ModelResponse([message, *calls], usage, None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    return Scripted()


def create_openai_clerk(ran, name="clerk", **options):
    from agents import Agent, function_tool

    look_up, refund = create_shop_tools(ran)
    tools = [function_tool(look_up), function_tool(refund, needs_approval=True)]
    return Agent(name, model=create_openai_model(), tools=tools, **options)


def create_langchain_model(policy=generate_output):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        _llm_type = property(lambda self: "scripted")

        def bind_tools(self, tools, **options):
            return self.bind(**options)

        def _generate(self, messages, *args, **kwargs):
            says = policy([({"human": "user"}.get(m.type, m.type), m.content) for m in messages])
            counts = says.usage and {
                "input_tokens": says.usage[0],
                "output_tokens": says.usage[1],
                "total_tokens": sum(says.usage),
            }
            requests = [{"name": name, "args": given, "id": id} for name, given, id in says.calls]
            message = AIMessage(
                says.text,
                tool_calls=[call for call in requests if isinstance(call["args"], dict)],
                invalid_tool_calls=[call for call in requests if isinstance(call["args"], str)],
                usage_metadata=counts,
                response_metadata={"finish_reason": "length" if says.cut_off else "stop"},
            )
            return ChatResult(generations=[ChatGeneration(message=message)])

    return Scripted()


def build_tool_loop(tools, policy=generate_output):
    """The usual graph of a model and its tools, not yet compiled."""
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from langgraph.types import Send

    model = create_langchain_model(policy)

    def each_call(state):
        calls = state["messages"][-1].tool_calls
        sends = [Send("tools", [{**call, "type": "tool_call"}]) for call in calls]
        return sends or tools_condition(state)

    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node(
        "tools", tools if callable(tools) else ToolNode(tools, handle_tool_errors=(LookupError,))
    )
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition if callable(tools) else each_call)


def create_langgraph_clerk(ran, **options):
    from langchain_core.tools import tool
    from langgraph.types import interrupt

    look_up, refund = create_shop_tools(ran)

    @tool("refund")
    def asking(order: str) -> str:
        """Pay an order back."""
        return refund(order) if interrupt(f"Refund {order}?") else "It was denied."

    return build_tool_loop([tool(look_up), asking]).compile(**options)


FRAMEWORKS = ("pydantic-ai", "openai-agents", "langgraph")


def script_calls(*requests):
    """Return a policy that makes each (name, arguments) call in every turn, always with one id."""

    def answer(transcript):
        roles = [role for role, _ in reversed(transcript)]
        index = roles[: roles.index("user")].count("tool")
        next_calls = [(*request, "call_0") for request in requests[index : index + 1]]
        return ModelOutput("Done.", next_calls, usage=USAGE)

    return answer


def build_agent(framework, functions, policy, needs_approval=False):
    """Build the framework's agent. `functions` is a list, or a dict by tool name."""
    if not isinstance(functions, dict):
        functions = {function.__name__: function for function in functions}
    if framework == "pydantic-ai":
        from pydantic_ai import Agent, DeferredToolRequests, Tool

        tools = [Tool(f, name=n, requires_approval=needs_approval) for n, f in functions.items()]
        return Agent(
            create_pydantic_model(policy), tools=tools, output_type=[str, DeferredToolRequests]
        )
    if framework == "openai-agents":
        from agents import Agent, function_tool

        tools = [
            function_tool(function, name_override=name, needs_approval=needs_approval)
            for name, function in functions.items()
        ]
        return Agent("agent", model=create_openai_model(policy), tools=tools)
    from langchain_core.tools import tool

    graph = build_tool_loop([tool(name)(function) for name, function in functions.items()], policy)
    return graph.compile(interrupt_before=["tools"] if needs_approval else None)


def build_target(framework, functions, policy, needs_approval=False, context=None):
    agent = build_agent(framework, functions, policy, needs_approval)
    if framework == "pydantic-ai":
        return ek.adapters.pydantic_ai_target(agent, deps=context)
    if framework == "openai-agents":
        return ek.adapters.openai_agents_target(agent, context=context)
    return ek.adapters.langgraph_target(agent, context=context)


def build_runner(framework, functions, policy):
    """Return a function that starts one run of the framework's agent, without evalkit."""
    agent = build_agent(framework, functions, policy)
    if framework == "pydantic-ai":
        return lambda: agent.run("hi")
    if framework == "openai-agents":
        from agents import RunConfig, Runner

        return lambda: Runner.run(agent, "hi", run_config=RunConfig(tracing_disabled=True))
    return lambda: agent.ainvoke({"messages": ["hi"]})


def _create_model_target(ran):
    async def model(request):
        pairs = []
        for message in request.messages:
            pairs += [(message.role, message.content)]
            pairs += [("tool", call.result) for call in message.tool_calls]
        says = generate_output(pairs)
        calls = [ek.ToolCall(name, given, id=id) for name, given, id in says.calls]
        return ek.Reply(says.text, tool_calls=calls, usage=says.usage and ek.Usage(*says.usage))

    look_up, refund = create_shop_tools(ran)
    return ek.model_target(model, tools=[look_up, ek.Tool(refund, needs_approval=True)])


def _create_plain_clerk(ran):
    """A clerk with no framework: from a turn to a reply, both in the HTTP contract's JSON."""
    tools = {tool.__name__: tool for tool in create_shop_tools(ran)}
    transcripts, parked = {}, {}

    def run(call, transcript, approved=True):
        try:
            result = tools[call["name"]](**call["arguments"]) if approved else "It was denied."
            status = "executed" if approved else "denied"
        except LookupError as error:
            result, status = str(error), "failed"
        transcript.append(("tool", result))
        return {**call, "status": status, "result": result}

    def answer(turn):
        transcript = transcripts.setdefault(turn["conversation"]["id"], [])
        waiting = parked.setdefault(turn["conversation"]["id"], {})
        calls = [
            run(waiting.pop(a["call"]["id"]), transcript, a["approved"]) for a in turn["approvals"]
        ]
        if not calls:
            waiting.clear()
            speaker = f"{turn['sender']}: " if turn["conversation"]["kind"] == "group" else ""
            transcript.append(("user", speaker + turn["text"]))
        if not turn["addressed"]:
            return None
        steps = []
        while not waiting and (not steps or steps[-1].calls):
            steps.append(generate_output(transcript))
            batch = len(transcript)
            for name, given, id in steps[-1].calls:
                call = {"id": f"{id}-{batch}", "name": name, "arguments": given, "batch": batch}
                if name == "refund":
                    waiting[call["id"]] = call
                calls.append(
                    {**call, "status": "pending"} if name == "refund" else run(call, transcript)
                )
        counts = {"input_tokens": USAGE[0] * len(steps), "output_tokens": USAGE[1] * len(steps)}
        usage = counts if all(step.usage for step in steps) else None
        return {"text": steps[-1].text if steps else "", "tool_calls": calls, "usage": usage}

    return answer


def _create_function_target(ran):
    from evalkit.targets.http_contract import write_turn

    answer = _create_plain_clerk(ran)

    def clerk(turn):
        if (said := answer(write_turn(turn, None))) is None:
            return None
        calls = [ek.ToolCall(**call) for call in said["tool_calls"]]
        return ek.Reply(
            said["text"], tool_calls=calls, usage=said["usage"] and ek.Usage(**said["usage"])
        )

    return clerk


KINDS = ("function", "model", "http", "pydantic-ai", "openai-agents", "langgraph")


@contextmanager
def create_clerk_target(kind, ran):
    if kind == "http":
        answer = _create_plain_clerk(ran)

        def serve(request):
            try:
                return answer(request.json) or {"text": None}
            except RuntimeError as error:
                return {"error": str(error)}

        with Server(serve) as server:
            yield ek.http_target(server.url)
        return
    yield {
        "function": lambda: _create_function_target(ran),
        "model": lambda: _create_model_target(ran),
        "pydantic-ai": lambda: ek.adapters.pydantic_ai_target(create_pydantic_clerk(ran)),
        "openai-agents": lambda: ek.adapters.openai_agents_target(create_openai_clerk(ran)),
        "langgraph": lambda: ek.adapters.langgraph_target(
            create_langgraph_clerk(ran), obeyed=lambda call: call.result == "It was denied."
        ),
    }[kind]()


def run_conversation(target, *steps, checks=(), **options):
    """The trial of one conversation. A step is a message, or a function of the chat."""
    from helpers.episodes import run_scripted_episode

    async def script(driver):
        chat = driver.open()
        for step in steps:
            await (step(chat) if callable(step) else chat.send(step))

    return run_scripted_episode(target, script, *checks, **options)


def format_calls(trial):
    """Each reply's calls, as `status name order`."""
    assert trial.refusal is None, trial.refusal
    return [
        [f"{c.status} {c.name} {c.arguments.get('order', '')}".strip() for c in reply.tool_calls]
        for reply in trial.responses
    ]


def approve_calls(chat):
    return chat.approve()


def deny_calls(chat):
    return chat.deny(reason="Too old.")
