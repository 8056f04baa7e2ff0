"""A command-line program as an agent."""

import asyncio
import errno
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from evalkit._utils.errors import ConfigError, ServiceError
from evalkit._utils.process import (
    CommandResult,
    Process,
    create_minimal_variables,
    parse_argv,
    parse_variables,
)
from evalkit._utils.records import frozen
from evalkit._utils.redaction import find_credentials
from evalkit._utils.threads import call_user_function
from evalkit.core.capture import Gap
from evalkit.core.replies import Reply
from evalkit.core.scope import get_secrets
from evalkit.core.tool_set import ToolSet
from evalkit.core.turns import Agent, ConversationKind, Turn
from evalkit.environments.approvals import execute_decisions
from evalkit.environments.directory import create_temporary_directory
from evalkit.environments.runtime import run_in_thread

MAX_STDOUT_BYTES = 10_000_000

# A prompt within a longer argument could be interpreted by the program, as by `sh -c`.
_PROMPT_ARGUMENT = re.compile(r"(--?[\w-]+=)?\{prompt\}")
_PLACEHOLDER = re.compile(r"\{(directory|mcp_url)\}")
_SCRIPT_PATH = re.compile(r"[\w./-]+\.(py|[cm]?js|ts|sh)")
_MAX_ERROR_CHARACTERS = 2_000
_INCOMPLETE_OUTPUT = Gap(
    "text",
    f"the command printed more than {MAX_STDOUT_BYTES:,} bytes, or a process that left its group "
    "kept its output open",
)


@frozen(repr=False)
class Command:
    """A command target's settings, and its factory."""

    argv: tuple[str, ...]
    env: Mapping[str, str]

    @classmethod
    def parse(cls, argv: object, env: object) -> Command:
        program, *arguments = parse_argv("argv", argv)
        if _PROMPT_ARGUMENT.fullmatch(program):
            raise ConfigError("argv[0] must be the agent's program, not {prompt}.")
        if os.sep in program and Path(program).is_file():  # It runs in another directory.
            program = str(Path(program).absolute())
        return cls((program, *arguments), parse_variables(env))

    @property
    def default_name(self) -> str:
        scripts = [item for item in self.argv[1:2] if _SCRIPT_PATH.fullmatch(item)]
        return Path((scripts or self.argv)[0]).name

    def __repr__(self) -> str:
        return f"<command {self.argv[0]}>"

    def describe_agent(self) -> dict[str, object]:
        """Return the settings that a run stores. Of the variables' values, only a digest is."""
        credentials = {name: [*find_credentials(value, name)] for name, value in self.env.items()}
        return {
            "argv": self.argv,
            "env": sorted(self.env),
            "credentials": [value for values in credentials.values() for value in values],
            "code": {name: value for name, value in self.env.items() if not credentials[name]},
        }

    @asynccontextmanager
    async def __call__(self, tools: ToolSet) -> AsyncIterator[Agent]:
        get_secrets().add_variables(self.env)
        with create_temporary_directory() as parent:
            try:
                directory = tools.directory
            except ConfigError:
                directory = parent / "work"
                directory.mkdir()
            values = {"directory": str(directory)}
            variables = create_minimal_variables(parent)
            if tools.specs or any("{mcp_url}" in text for text in (*self.argv, *self.env.values())):
                # The first use imports the `mcp` package.
                url = await call_user_function(getattr, tools, "mcp_url")
                values["mcp_url"] = variables["EVALKIT_MCP_URL"] = url

            def substitute(text: str) -> str:
                return _PLACEHOLDER.sub(lambda match: values[match[1]], text)

            variables |= {name: substitute(value) for name, value in self.env.items()}
            yield _CommandAgent([*map(substitute, self.argv)], directory, variables)


class _CommandAgent:
    """Runs the program once for each message that addresses it."""

    def __init__(self, argv: list[str], directory: Path, variables: dict[str, str]) -> None:
        self._argv, self._directory, self._variables = argv, directory, variables
        self._group_messages: dict[str, list[str]] = {}
        self._conversation_ids: set[str] = set()

    async def __call__(self, turn: Turn) -> Reply | None:
        prompt, conversation = turn.text, turn.conversation
        if turn.attachments or (turn.history and conversation.id not in self._conversation_ids):
            raise ServiceError(
                "A command receives only a message's text, and this turn has "
                f"{'attachments' if turn.attachments else 'recorded history'}. Put files in the "
                "environment's directory, or use a function that runs the command."
            )
        self._conversation_ids.add(conversation.id)
        if turn.approvals:
            prompt, _ = await execute_decisions(turn.tools, turn.approvals)
        elif conversation.kind is ConversationKind.GROUP:
            self._group_messages.setdefault(conversation.id, []).append(f"{turn.sender}: {prompt}")
            if not turn.addressed:
                return None
            prompt = "\n\n".join(self._group_messages.pop(conversation.id))
        process = self._start_process(prompt, conversation.id)
        waiting = asyncio.ensure_future(run_in_thread(process.wait))
        try:
            result = await asyncio.shield(waiting)
        except asyncio.CancelledError:
            process.kill()
            with suppress(asyncio.CancelledError):
                await waiting  # The state must not be captured while the program can change it.
            raise
        if not result.ok:
            raise ServiceError(_format_failure(result))
        gaps = [] if result.is_stdout_complete else [_INCOMPLETE_OUTPUT]
        return Reply(result.stdout.strip(), gaps=gaps)

    def _start_process(self, prompt: str, conversation_id: str) -> Process:
        argv = [
            f"{match[1] or ''}{prompt}" if (match := _PROMPT_ARGUMENT.fullmatch(item)) else item
            for item in self._argv
        ]
        try:
            return Process(
                argv,
                directory=self._directory,
                env={"EVALKIT_CONVERSATION_ID": conversation_id, **self._variables},
                stdin="" if any(map(_PROMPT_ARGUMENT.fullmatch, self._argv)) else prompt,
                stdout_limit=MAX_STDOUT_BYTES,
            )
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno != errno.E2BIG:
                message = f"Cannot start {argv[0]!r}: {error}. Correct argv, or PATH in env=."
                # A relative path is in the trial's directory, which differs between cases.
                is_fatal = error.filename == argv[0] and not argv[0].startswith(".")
                raise ServiceError(message, fatal=is_fatal) from None
            raise ServiceError(
                f"The prompt cannot be an argument: {error}. Remove {{prompt}} from argv, so that "
                "it is sent on standard input."
            ) from None


def _format_failure(result: CommandResult) -> str:
    # Redacted first, since truncation could split a secret.
    output = get_secrets().redact(result.output.strip() or result.stdout.strip())
    return f"{result.summary} {output[-_MAX_ERROR_CHARACTERS:]}".strip()
