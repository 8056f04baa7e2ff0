"""The state that the stages share: a `Session` for all tries, and a `Context` for one."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

import attrs
lazy from pathspec import GitIgnoreSpec

from evalkit._utils.errors import ConfigError
from evalkit._utils.process import CommandResult
from evalkit._utils.records import frozen
from evalkit._utils.redaction import Secrets
from evalkit._utils.text import truncate_text
from evalkit.gate.change import Change
from evalkit.gate.check_edits import expand_command, find_check_edits
from evalkit.gate.git import Tree
from evalkit.gate.junit import TestRun, run_tests
from evalkit.gate.settings import Settings
from evalkit.gate.workspace import Workspace
lazy from evalkit.grading.judge import Judge
lazy from evalkit.models.request import Model

type ModelChoice = Judge | Model | str | Literal[False] | None

_MAX_LIST_ITEMS = 50


@frozen
class Waivers:
    """The exceptions that the caller allows. The change cannot add any."""

    test_changes: tuple[str, ...]
    test_removals: tuple[str, ...]
    edits: tuple[str, ...]
    reverts: tuple[str, ...]


@attrs.define(slots=False)
class Session:
    """Created before the first try, so that the agent cannot alter it between tries."""

    task: str
    base: Tree
    settings: Settings
    waivers: Waivers
    review: ModelChoice
    judge: ModelChoice
    secrets: Secrets

    @cached_property
    def base_workspace(self) -> Workspace:
        base = self.base
        return Workspace.create(base, base=base, settings=self.settings, head=base.name)

    @cached_property
    def built_base_workspace(self) -> Workspace:
        self.build(self.base_workspace)
        return self.base_workspace

    @cached_property
    def base_run(self) -> TestRun:
        """The base's tests on the base's code, run once for all tries."""
        return self.run_tests(self.built_base_workspace, "base")

    def build(self, workspace: Workspace) -> CommandResult | None:
        command = self.settings.build
        return workspace.run(command, timeout=self.settings.timeout) if command else None

    def run_tests(self, workspace: Workspace, side: Literal["base", "change"]) -> TestRun:
        """Run the tests command. On the base side, pytest continues after errors."""
        command, timeout = str(self.settings.tests), self.settings.timeout
        text = expand_command(workspace.tree, self.settings.project, command)
        return run_tests(workspace, command, command_text=text, side=side, timeout=timeout)


@attrs.define(slots=False)
class Context:
    session: Session
    change: Change
    head: str

    @property
    def settings(self) -> Settings:
        return self.session.settings

    @cached_property
    def workspace(self) -> Workspace:
        return self.create_workspace()

    def create_workspace(self) -> Workspace:
        tree, base = self.change.tree, self.change.base
        return Workspace.create(tree, base=base, settings=self.settings, head=self.head)

    @cached_property
    def check_edits(self) -> dict[str, str]:
        return find_check_edits(self.change, self.settings)


def match_paths(patterns: Iterable[str], paths: Iterable[str], project: str = "") -> list[str]:
    """Return the `paths` that match `patterns`, as in a .gitignore at the root or in `project`."""
    if not (lines := [line[1:] if line.startswith("./") else line for line in patterns]):
        return []
    try:
        spec = GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise ConfigError(f"{error}. Write path patterns as in a .gitignore.") from None
    return [p for p in paths if any(map(spec.match_file, {p, p.removeprefix(project)}))]


def format_list(items: Sequence[object]) -> str:
    """Format the first 50 `items` as a bulleted list."""
    lines = [f"- {truncate_text(str(item), 600)}" for item in items[:_MAX_LIST_ITEMS]]
    if len(items) > len(lines):
        lines.append(f"- and {len(items) - len(lines):,} more")
    return "\n".join(lines)
