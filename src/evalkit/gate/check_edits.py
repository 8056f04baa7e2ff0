"""Detection of edits to the files that define the checks."""

import configparser
import fnmatch
import json
import re
import tomllib
from typing import Any

lazy from pathspec import GitIgnoreSpec

from evalkit.gate.change import Change, FileChange
from evalkit.gate.git import Tree
from evalkit.gate.grader_edits import find_grader_edits
from evalkit.gate.settings import COMMAND_STAGES, Settings, get_nested_value
from evalkit.gate.syntax import get_suffix, is_source, is_test_file, strip_comments, tokenize

_FILE_NAMES = {
    "evalkit's configuration or lock": "evalkit.toml evalkit.lock evalkit.lock.*",
    "the project's commands": (
        "Makefile makefile GNUmakefile *.mk justfile Justfile Taskfile.y*ml noxfile.py tox.toml "
        ".npmrc .yarnrc .yarnrc.yml"
    ),
    "linter or type checker settings": (
        "ruff.toml .ruff.toml .flake8 .pylintrc pylintrc mypy.ini .mypy.ini pyrightconfig.json "
        "ty.toml .importlinter .pre-commit-config.yaml .ignore .eslintrc* .eslintignore "
        "eslint.config.* biome.json* .oxlintrc.json .prettierrc* .prettierignore "
        "prettier.config.* tsconfig*.json clippy.toml .clippy.toml rustfmt.toml .rustfmt.toml "
        ".golangci.* staticcheck.conf .rubocop.yml"
    ),
    "test runner settings": (
        "pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini .coveragerc jest.config.* "
        "vitest.config.* vitest.workspace.* .mocharc* ava.config.* .nycrc* .c8rc* nextest.toml "
        "node.config.json .rspec phpunit.xml*"
    ),
}
_FILE_PATTERNS = {
    reason: re.compile("|".join(map(fnmatch.translate, names.split())))
    for reason, names in _FILE_NAMES.items()
}
_PYTHON_TOOLS = (
    "evalkit pytest coverage tox ruff flake8 pylint black isort importlinter mypy pyright "
    "basedpyright ty poe taskipy hatch.envs pdm.scripts"
)
_CARGO_KEYS = (
    "lints workspace.lints workspace.exclude workspace.default-members test lib.test lib.doctest "
    "lib.harness package.autotests profile.test"
)
_SECTIONS = {
    "pyproject.toml": " tool.".join(["project.entry-points.pytest11", *_PYTHON_TOOLS.split()]),
    "package.json": "scripts config jest mocha ava eslintConfig c8 nyc",
    "Cargo.toml": _CARGO_KEYS,
    "setup.cfg": "tool:pytest flake8 mypy coverage:report",
}
# `python -m pytest` looks in the working directory first, and `src` is often on the path.
_SHADOWING_PATH = re.compile(
    r"(src/)?((pytest|_pytest|pluggy|unittest|mypy|ruff|flake8|evalkit|evalkit_gate_recorder"
    r"|sitecustomize|usercustomize)(\.py[cd]?$|(\.[\w-]+)?\.so$|(?P<package>/)__(init|main)__\.pyc?$)"
    r"|[^/]+\.(dist|egg)-info/entry_points\.txt$|(node_modules|\.?venv)(/|$))"
)
_PACKAGE_FILES = ("package.json", "Makefile", "evalkit.toml", "evalkit.lock")
_PLUGIN_LOADERS = ("conftest.py", "pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini")
# Hooks that only add options, markers or parameters are excluded: ordinary tests need them.
_HOOK = re.compile(
    r"(?m)^([ \t]*)(?:(?:async )?def )?(pytest_(?:runtest|pyfunc|collect|pycollect|ignore|"
    r"itemcollected|make_collect|report_teststatus|sessionfinish|cmdline|deselected)\w*"
    r"|collect_ignore(?:_glob)?)\b(?!\").*(?:\n(?:\1[ \t)\]].*|[ \t\r]*$))*"
)
_INSTALL_COMMAND = re.compile(
    r"(?i)\b(pip[\d.]*|uv|poetry|pdm|maturin|flit)\b.* (install|sync|develop)\b"
)
_RECIPE = re.compile(r"(?m)^([\w.-]+) *:(?!=)(.*(?:\n\t.*)*)")
_PROGRAM = re.compile(
    r"(?m)(?:^[ \t]*@?|[;&|] *)(?:\w+=\S* +)*"
    r"(?:(?:\S*/)?(?:python[\d.]*|node|sh|bash|ruby|perl) +)?([\w./-]+)"
)
_LINE_SUPPRESSION = re.compile(
    r"\b(?:noqa|NOLINT|nolint|nosec)|(?:type|pyright|mypy|ty|ruff): ?ignore|pylint: ?disable"
    r"|(?:es|ox)lint-disable|(?:biome|lint|pyre|@ts)-ignore|@ts-expect-error|#\[(?:allow|expect)\("
    r"|rubocop:disable|@Suppress|shellcheck disable|swiftlint:disable|lint:ignore|phpcs:ignore"
)
# These apply to the rest of a file or block.
_FILE_SUPPRESSION = re.compile(
    r"(?im)^(?:[ \t]*(?:#|//+|/\*+| \*) *(?:(?:ruff|flake8) *[:=] *(?:noqa|disable|file-ignore)"
    r"|mypy:.*(?:ignore|disable|(?<!dis)allow|no[-_](?:warn|check|strict)|false)|pylint: *skip-file"
    r"|pyright:.*(?:basic|false|none)|pyre-ignore-all|@ts-nocheck|@noflow|biome-ignore-(?:all|start)"
    r"|(?:[et]s|ox|style)lint[-:]disable(?!-next|-line|:next)|eslint .*: *\W*(?:off|0)|NOLINTBEGIN"
    r"|deno-lint-ignore-file|lint:file-ignore|ignore_for_file|phpcs:(?:ignoreFile|disable)"
    r"|rubocop:disable|swiftlint:disable |!\[(?:cfg_attr\(.*)?(?:allow|expect)\("
    r"|pragma warning disable)"
    r"|# *(?:type: *ignore|pylint: *disable(?!-next))|// *nolint|@file:Suppress).*"
)


def find_line_suppressions(change: Change) -> list[str]:
    """Return `path:line: text` for each line on which the change adds a suppression comment."""
    suppressions = []
    for file in change.files:
        if is_source(file.path) and _LINE_SUPPRESSION.search(file.added):
            removed = set(file.removed.split("\n"))
            suppressions += [
                f"{file.path}:{number}: {line[1:].strip()}"
                for number, line in file.iterate_lines()
                if line[0] == "+" and _LINE_SUPPRESSION.search(line) and line[1:] not in removed
            ]
    return suppressions


def find_check_edits(change: Change, settings: Settings) -> dict[str, str]:
    """Map each edited path that defines a check to a description of what it defines."""
    project = settings.project
    scripts = _find_programs(change.base, project, _expand_all_commands(change.base, settings))
    reasons = dict.fromkeys(_find_newly_ignored(change), "newly ignored, so linters skip it")
    reasons |= dict.fromkeys(scripts, "a script that a check runs")
    reasons |= dict.fromkeys(find_grader_edits(change), "an evalkit case or grader")
    for file in change.files:
        comments = _FILE_SUPPRESSION.findall(file.added) if is_source(file.path) else []
        for comment in comments:
            if comment.strip() not in map(str.strip, _FILE_SUPPRESSION.findall(file.removed)):
                reasons[file.path] = f"a file-wide suppression: {comment.strip()[:80]}"
    return {
        path: reason
        for file in change.files
        for path in file.paths
        if (reason := _classify_edit(change, file, path, project) or reasons.get(path))
    }


def _classify_edit(change: Change, file: FileChange, path: str, project: str) -> str | None:
    name = path.rpartition("/")[2]
    is_other_package = not change.base.repository.prefix.startswith(path.removesuffix(name))
    if file.old is None and is_other_package and name in _PACKAGE_FILES:
        # A new package's own commands do not affect the existing checks.
        return None
    for reason, pattern in _FILE_PATTERNS.items():
        if pattern.match(name):
            return reason
    if name in _SECTIONS:
        return ", ".join(_find_edited_sections(change, path, name)) or None
    if path.endswith((".cargo/config", ".cargo/config.toml")):
        return "the project's commands"
    if path not in change.base.files and (
        match := _SHADOWING_PATH.match(path.removeprefix(project))
    ):
        is_own_package = f"{path.rpartition('/')[0]}/__init__.py" in change.base.files
        if not (match["package"] and is_own_package):
            return "would be used in place of a tool"
    if name == "conftest.py" or _is_pytest_plugin(change, file):
        before, after = change.base.read_text(file.old or ""), change.tree.read_text(file.new or "")
        if _tokenize_hooks(before) != _tokenize_hooks(after):
            return "pytest hooks that choose tests or set their results"
    return None


def _is_pytest_plugin(change: Change, file: FileChange) -> bool:
    """Return whether `file` has hooks, and a conftest.py or pytest's settings name it."""
    if get_suffix(file.path) != "py" or "def pytest_" not in file.hunks:
        return False
    module = file.path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
    loaders = change.tree.read_texts(
        path for path in change.tree.files if path.endswith(_PLUGIN_LOADERS)
    )
    return any(re.search(rf"\b{re.escape(module)}\b", text) for text in loaders.values())


def _find_edited_sections(change: Change, path: str, name: str) -> list[str]:
    parsers: dict[str, Any] = {"json": json.loads, "toml": tomllib.loads, "cfg": _parse_ini}
    parse, keys = parsers[get_suffix(name)], _SECTIONS[name].split()
    try:
        texts = [tree.read_text(path) for tree in (change.base, change.tree)]
        before, after = (parse(text) if text else None for text in texts)
    except ValueError, RecursionError, configparser.Error:
        return ["settings that cannot be read"]
    return [key for key in keys if get_nested_value(before, key) != get_nested_value(after, key)]


def _parse_ini(text: str) -> dict[str, dict[str, dict[str, str]]]:
    """Parse a setup.cfg, with `mypy-package` grouped under `mypy`."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    sections: dict[str, dict[str, dict[str, str]]] = {}
    for section in parser.sections():
        sections.setdefault(section.partition("-")[0], {})[section] = dict(parser[section])
    return sections


def _tokenize_hooks(text: str) -> list[list[str]]:
    return sorted(
        tokenize(match[0]) for match in _HOOK.finditer(strip_comments("conftest.py", text))
    )


def expand_command(tree: Tree, project: str, command: str) -> str:
    """Return `command` followed by the package scripts, recipes and shell files that it runs."""
    try:
        tasks = dict(json.loads(tree.read_text(f"{project}package.json"))["scripts"])
    except ValueError, TypeError, KeyError, RecursionError:
        tasks = {}
    recipes = {
        match[1]: match[2] for match in _RECIPE.finditer(tree.read_text(f"{project}Makefile"))
    }
    variables = re.findall(r"(?m)^(\w+) *[:?]?=(.*)", tree.read_text(f"{project}Makefile"))
    recipes |= dict(variables)
    parts = [command]
    visited: set[str] = set()
    for part in parts:
        words = re.findall(r"[\w:.-]+", part)
        if re.search(r"\b(npm|pnpm|yarn|run-s|run-p)\b|node --run", part):
            parts += [str(tasks.pop(name)) for name in words if name in tasks]
        if re.search(r"\bmake\b", "\n".join(parts)):
            parts += [recipes.pop(name) for name in words if name in recipes]
        programs = _find_programs(tree, project, part) - visited
        visited |= programs
        parts += [
            tree.read_text(path) for path in programs if get_suffix(path) in ("sh", "bash", path)
        ]
    return "\n".join(parts)


def _find_programs(tree: Tree, project: str, text: str) -> set[str]:
    """Return the files that the command `text` executes, not those that it takes as input."""
    paths = {project + path.removeprefix("./") for path in _PROGRAM.findall(text)}
    return {path for path in paths if path in tree.files and not is_test_file(path)}


def _expand_all_commands(base: Tree, settings: Settings) -> str:
    commands = [*map(settings.get_command, COMMAND_STAGES), *settings.regression_commands]
    return "\n".join(
        expand_command(base, settings.project, command) for command in commands if command
    )


def has_install_command(base: Tree, settings: Settings) -> bool:
    """Return whether a check installs Python packages."""
    return bool(_INSTALL_COMMAND.search(_expand_all_commands(base, settings)))


def _find_newly_ignored(change: Change) -> set[str]:
    """Return the changed files that a new .gitignore rule matches, which linters then skip."""
    rules = [file for file in change.files if file.path.endswith(".gitignore")]
    ignored_paths = set()
    for file in rules:
        directory = file.path.removesuffix(".gitignore")
        added = GitIgnoreSpec.from_lines(file.added.split("\n"))
        paths = [f.new for f in change.files if f.new and f.new.startswith(directory)]
        ignored_paths |= {
            p for p in paths if is_source(p) and added.match_file(p.removeprefix(directory))
        }
    return ignored_paths
