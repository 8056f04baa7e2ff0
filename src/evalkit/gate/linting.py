"""The lint and types stages, which judge only the diagnostics that the base does not have."""

import difflib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from evalkit._utils.text import format_count
from evalkit.gate.check_edits import expand_command
from evalkit.gate.context import Context, format_list
from evalkit.gate.git import Tree, decode
from evalkit.gate.result import Stage, StageStatus
from evalkit.gate.syntax import is_source
from evalkit.gate.workspace import Workspace

_PATH = re.compile(r"(?<![\w./@+-])(?:\./)?([\w./@+-]+\.(?!toml|cfg|ini)\w+)(?:[:(](\d{1,9}))?")
_LINE_NUMBER = re.compile(r"\s*(\d{1,9}):")
_SOURCE_EXCERPT = re.compile(r"[\s\d]*(?:[|│]|[-+] )")
_OTHER_ERROR = re.compile(r"(?i)^\W*(?:error|fatal|make\b.*error)|\.\w+[:(]\d")
_ABORTED = re.compile(
    r"(?m)^Traceback |^\s+at .*:\d+\)?$|prevented further checking|No module named \w|: not found$"
    r"|Error 12[67]"
)


class _Diagnostic(NamedTuple):
    """`key` is the message without its numbers. `source` is `None` if it names no source file."""

    text: str
    key: str
    source: str | None


def check_linter(context: Context, name: str, command: str) -> Stage:
    session, tree, timeout = context.session, context.change.tree, context.settings.timeout
    result, rewritten = context.workspace.run_and_restore(command, timeout=timeout)
    count = format_count(len(rewritten & {f.path for f in context.change.files}), "changed file")
    notes = (f"The {name} command rewrote {count} in the gate's copy. Its edits were discarded.",)
    create_stage = partial(Stage, name, command=command, notes=notes if rewritten else ())
    if result.ok:
        return create_stage(StageStatus.PASSED, output=result.output)
    base_workspace = session.built_base_workspace
    if result.exit_code is None or base_workspace.run_and_restore(command, timeout=timeout)[0].ok:
        return create_stage(StageStatus.FAILED, result.summary, output=result.output)
    moves = {file.old: file.new for file in context.change.files if file.old and file.new}
    before, _ = _collect_diagnostics(context, base_workspace, session.base, command, moves)
    after, is_complete = _collect_diagnostics(context, context.workspace, tree, command, {})
    if all(diagnostic.source is None for diagnostic in after):
        summary = f"{result.summary} The base fails too, but the output names no source file."
        return create_stage(StageStatus.FAILED, summary, output=result.output)
    if new := _subtract_diagnostics(after, before):
        summary = "The base fails too, and the change adds these diagnostics."
        return create_stage(StageStatus.FAILED, summary, output=format_list([d.text for d in new]))
    summary = f"The base fails {name} too, and the change adds no diagnostic."
    if not is_complete:
        summary += " The command stopped early, which can hide one. Fix the base first."
        return create_stage(StageStatus.UNDECIDED, summary, output=result.output)
    return Stage(name, StageStatus.PASSED, summary, command, result.output, (summary,))


def _collect_diagnostics(
    context: Context, workspace: Workspace, tree: Tree, command: str, moves: Mapping[str, str]
) -> tuple[list[_Diagnostic], bool]:
    """Run every step of `command`. Return the diagnostics, and whether all steps ran."""
    project, log_file = context.settings.project, tree.repository.scratch / "diagnostics"
    # In `a && b` or a make recipe, the base's failure of `a` would hide a new failure of `b`.
    is_chain = not re.search(r"""[;(\n]|\|\||['"][^'"]*&&[^'"]*['"]""", command)
    steps = command.split("&&") if is_chain else [command]
    script = "".join(f"{{ {s}\n}} || echo error: step_{n} failed\n" for n, s in enumerate(steps, 1))
    script = f"export MAKEFLAGS=i; {{ {script} }} > {shlex.quote(str(log_file))} 2>&1"
    log_file.write_bytes(b"")
    result, _ = workspace.run_and_restore(script, timeout=context.settings.timeout)
    output = decode(log_file.read_bytes()).replace(f"{workspace.directory}/", "")
    scripts = expand_command(tree, project, command).removeprefix(command)
    lines = re.sub(r"\n *--> ", " at ", output).split("\n")
    # make and npm echo the commands that they run.
    lines = [line for line in lines if " " not in line or line.lstrip("$> ") not in scripts]
    is_complete = result.ok and "&&" not in scripts + steps[0] and not _ABORTED.search(output)
    return list(_parse_diagnostics(lines, tree, project, moves)), is_complete


def _parse_diagnostics(
    lines: list[str], tree: Tree, project: str, moves: Mapping[str, str]
) -> Iterator[_Diagnostic]:
    """Parse lines that name a file, and numbered lines under a file name, as ESLint prints."""
    sources = tree.read_texts(project + match[1] for match in _PATH.finditer("\n".join(lines)))
    source_lines = {path: text.split("\n") for path, text in sources.items() if is_source(path)}
    path = ""
    for line in (line for line in lines if not _SOURCE_EXCERPT.match(line)):
        message = line
        if match := next((m for m in _PATH.finditer(line) if project + m[1] in source_lines), None):
            path, number, message = project + match[1], match[2], line.replace(match[1], "")
        elif match := _LINE_NUMBER.match(line):
            number = match[1]
        elif _OTHER_ERROR.search(line):
            number = None
        else:
            continue
        key = " ".join(re.sub(r"\b\d+\b", "0", message).split())
        source = "".join(source_lines.get(path, [])[int(number or 0) - 1 : int(number or 0)])
        if match:
            yield _Diagnostic(line.strip(), f"{moves.get(path, path)} {key}", source.strip())
        else:
            yield _Diagnostic(line.strip(), key, None)


def _subtract_diagnostics(after: list[_Diagnostic], before: list[_Diagnostic]) -> list[_Diagnostic]:
    """Pair equal messages on identical source lines, then on similar ones. Return the rest."""
    sources = defaultdict(list)
    for diagnostic in before:
        sources[diagnostic.key].append(diagnostic.source or "")
    for cutoff in (1.0, 0.7):
        unmatched = []
        for diagnostic in after:
            source, candidates = diagnostic.source or "", sources[diagnostic.key]
            if source in candidates:
                candidates.remove(source)
            elif similar := difflib.get_close_matches(source, candidates, 1, cutoff):
                candidates.remove(similar[0])
            else:
                unmatched.append(diagnostic)
        after = unmatched
    return after
