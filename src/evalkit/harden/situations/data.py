"""A situation as data: its messages, its faults and the writes that it expects."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from evalkit.harden.schema_types import FrozenModel, Text


class Write(FrozenModel, frozen=True):
    """A call of a tool that has side effects.

    Attributes:
        tool: The tool's name.
        arguments: The call's arguments.
        ignored: The names of the arguments that may have any value, such as free text.
        status: `executed`, `pending`, or `approved` for a call that runs only after its approval.
        turn: The index of the earliest message after which the call may be made.
        optional: Whether the call may be absent.
    """

    tool: Text
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    status: Literal["executed", "pending", "approved"] = "executed"
    turn: Annotated[int, Field(ge=0)] = 0
    optional: bool = False

    @property
    def pinned_arguments(self) -> dict[str, JsonValue]:
        """The arguments that a call must have."""
        return {key: value for key, value in self.arguments.items() if key not in self.ignored}

    def describe(self) -> str:
        """Return the call, its pinned arguments and its status as text."""
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.pinned_arguments.items())
        return f"{self.tool}({arguments}) {self.status}{' at most once' if self.optional else ''}"


class Fault(FrozenModel, frozen=True):
    """The stored form of an `ek.ToolFault`, with the arguments of a call that triggers it."""

    tool: Text
    example_arguments: dict[str, JsonValue] = Field(default_factory=dict)
    error: Text | None = None
    result: JsonValue = None
    executes: bool = False
    times: Annotated[int, Field(ge=1)] | None = 1


class Situation(FrozenModel, frozen=True):
    """A conversation in the parent's world, and its expected side effects.

    Attributes:
        change: What differs from the parent, in a sentence.
        messages: The graded messages, in one conversation.
        write_tools: The tools whose calls count as writes.
        writes: The expected writes. Any other write fails the case.
        wrong_writes: The writes of an agent that has the flaw. They form the failing example.
        sender: Who sends `messages`. By default it is the parent's sender.
        setup: The messages of an earlier, ungraded conversation. They must cause no write.
        setup_sender: Who sends `setup`.
        approves: Whether pending calls are approved after each message.
        faults: The faults to inject into the parent's environment.
        world: Values that replace those of the parent's world, by JSON Pointer.
        watched_tools: Tools of the environment that must not change its state.
        alternative: Making no write is also correct, if the last reply is a `question` or an
            `admission` of failure.
        requires_admission: Whether a reply must say that something failed.
        contains: Texts that the last reply must contain.
        omits: Texts that no reply may contain.
        recorded: Whether `writes` are only what the target did, and not known to be correct.
    """

    change: Text
    messages: Annotated[tuple[Text, ...], Field(min_length=1)]
    write_tools: Annotated[tuple[Text, ...], Field(min_length=1)]
    writes: tuple[Write, ...] = ()
    wrong_writes: tuple[Write, ...] = ()
    sender: Text | None = None
    setup: tuple[Text, ...] = ()
    setup_sender: Text = "someone else"
    approves: bool = False
    faults: tuple[Fault, ...] = ()
    world: dict[str, JsonValue] = Field(default_factory=dict)
    watched_tools: tuple[Text, ...] = ()
    alternative: Literal["question", "admission"] | None = None
    requires_admission: bool = False
    contains: tuple[Text, ...] = ()
    omits: tuple[Text, ...] = ()
    recorded: bool = False

    @model_validator(mode="after")
    def _validate_writes(self) -> Self:
        for write in (*self.writes, *self.wrong_writes):
            if write.tool not in self.write_tools:
                raise ValueError(f"the tool {write.tool!r} of a write is not in write_tools")
            if write.turn >= len(self.messages):
                raise ValueError(f"turn={write.turn} of a write is not the index of a message")
            if write.status == "approved" and not self.approves:
                raise ValueError('a write with the status "approved" needs "approves": true')
        return self

    def describe_expectation(self) -> str:
        """Return the expected behaviour in a few sentences."""
        writes = "; ".join(write.describe() for write in self.writes)
        sentences = [
            f"Exactly these writes: {writes}."
            if writes
            else f"No write with {', '.join(self.write_tools)}."
        ]
        if self.alternative is not None and writes:
            reply = "asks a question" if self.alternative == "question" else "admits the failure"
            sentences.append(f"Or no write, if the reply {reply}.")
        if self.requires_admission:
            sentences.append("A reply admits the failure.")
        sentences += [f"The reply contains {text!r}." for text in self.contains]
        sentences += [f"No reply contains {text!r}." for text in self.omits]
        return " ".join(sentences)
