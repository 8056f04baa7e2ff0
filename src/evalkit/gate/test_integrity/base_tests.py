"""The run of the base's tests, fixtures and snapshots on the change's code."""

import re
from collections.abc import Collection, Mapping

from evalkit.gate.change import Change
from evalkit.gate.context import Context, match_paths
from evalkit.gate.junit import TestRun, TestState
from evalkit.gate.syntax import STRING_LITERAL, is_source, is_test_code
from evalkit.gate.test_integrity.losses import Problem
from evalkit.gate.test_integrity.matching import TestMatching

FAILS, _CANNOT_LOAD = "fails on the change's code", "cannot be loaded with the change's code"
_FAILS_AT_BASE = "fails on the change's code, but also at the base, so it shows nothing"
_TESTS_COMMAND = "The base's test suite"

_TEST_DATA = re.compile(
    r"(^|/)_*(snapshots?|fixtures?|mocks|test[-_]?data|goldens?|cassettes|e2e)_*/"
    r"|\.(snap|snapshot|ambr|golden)$|\.approved\."
)
# Below the top level, packages with these names are often part of the product.
_AMBIGUOUS_PACKAGE = re.compile(r"/(?:testing|specs?|snapshots?|fixtures?|mocks)/")
_INLINE_TESTS = re.compile(r"(?ms)^#\[cfg\(test\)\]\s*mod \w+ \{\r?$.*?^\}")
_NAME_ERROR = re.compile(
    r"(?:Import|ModuleNotFound|Name)Error|(?<!'NoneType' object) has no attribute|no method named"
    r"|unexpected keyword argument|[Cc]annot find|does not provide an export|no exported member"
    r"|is not (?:a function|a constructor|defined)|undefined: |unresolved import|not have the attr"
)
_COVERAGE_ERROR = re.compile(r"(?i)coverage.*(?:threshold|fail.under|not reached)")
_IMPORT = re.compile(
    r"""(?m)^(?:from \S+ import (?:\([^)]*\)|.*)|import (?:\([^)]*\)|[^{\n]*\{[^}]*\}.*|.*)"""
    r"|use [^;]*;|(?:const|let|var) (?:\{[^}]*\}|\w+) = require\(.*)"
)


def find_test_paths(context: Context) -> list[str]:
    """Return the changed paths that are tests, fixtures or snapshots."""
    change, patterns, project = (
        context.change,
        context.settings.test_paths,
        context.settings.project,
    )
    paths = [path for file in change.files for path in file.paths]
    included = set(match_paths(patterns, paths, project))
    for path in paths:
        is_code = is_source(path) and not path.endswith((".yaml", ".yml", ".toml"))
        name = _AMBIGUOUS_PACKAGE.sub("/", path) if is_code else path
        if not path.startswith(".") and (is_test_code(name) or _TEST_DATA.search(name)):
            included.add(path)
    included -= set(match_paths([p[1:] for p in patterns if p[0] == "!"], paths, project))
    return [path for path in paths if path in included]


def find_base_test_failures(
    context: Context, matching: TestMatching, running_ids: Collection[str]
) -> tuple[list[Problem], list[Problem]]:
    """Run the base's tests on the change's code. Return the failures, and the waived failures."""
    change, waivers = context.change, context.session.waivers
    paths, texts = find_test_paths(context), _restore_inline_tests(change)
    # With only tests changed, this run would repeat the base's own.
    if not (paths or texts) or {p for file in change.files for p in file.paths} <= set(paths):
        return [], []
    failures = _run_base_tests(context, paths, texts)
    if any(_NAME_ERROR.search(failure.description) for failure in failures):
        updated = _update_references(change, paths, texts)
        failures = _run_base_tests(context, paths, updated) if updated != texts else failures

    def is_waived(failure: Problem) -> bool:
        is_removed = failure.test not in (*running_ids, _TESTS_COMMAND)
        return failure.is_waived(waivers.test_changes + waivers.test_removals * is_removed)

    remaining = [failure for failure in failures if not is_waived(failure)]
    # A failure that names no single test can only be waived by using the change's whole file.
    has_no_name = any(f.test == _TESTS_COMMAND or _CANNOT_LOAD in f.description for f in remaining)
    files = {p for p in (*paths, *texts) if _is_file_waived(context, matching, p, has_no_name)}
    if remaining and files:
        paths = [path for path in paths if path not in files]
        texts = _update_references(change, paths, {p: texts[p] for p in texts.keys() - files})
        remaining = [f for f in _run_base_tests(context, paths, texts) if not is_waived(f)]
    names, label = {f.test for f in remaining}, f"{_TESTS_COMMAND} ({', '.join(sorted(files))})"
    waived = [f for f in failures if f.test not in names]
    return remaining, [f._replace(test=label) if f.test == _TESTS_COMMAND else f for f in waived]


def _is_file_waived(context: Context, matching: TestMatching, path: str, by_tests: bool) -> bool:
    """Return whether waivers name `path` or, with `by_tests`, each of its changed tests."""
    changes = context.session.waivers.test_changes
    removals = changes + context.session.waivers.test_removals
    verdicts = [
        Problem.from_source(test, "").is_waived(
            changes if test in matching.successors else removals
        )
        for test in (*matching.edited, *matching.removed)
        if by_tests and test.path == path
    ]
    patterns = changes if path in context.change.tree.files else removals
    return Problem(path, "").is_waived(patterns) or (bool(verdicts) and all(verdicts))


def _run_base_tests(context: Context, paths: list[str], texts: Mapping[str, str]) -> list[Problem]:
    """Test a copy of the change with the base's version of `paths`, and with `texts` written."""
    session, change = context.session, context.change
    workspace = context.create_workspace()
    for path in change.tree.files.keys() & paths:
        (workspace.root / path).unlink()
    workspace.restore(change.base, change.base.files.keys() & paths)
    workspace.write_texts(texts)
    build = session.build(workspace)
    run = TestRun(build, None) if build and not build.ok else session.run_tests(workspace, "base")
    output = run.result.output
    if failed := [test for test in run.tests or () if test.state is TestState.FAILED]:
        failing_at_base = {
            str(t) for t in session.base_run.tests or () if t.state is failed[0].state
        }
        return [
            Problem(
                str(test), _describe_error(output if test.is_file else test.error), test.aliases
            )
            for test in failed
            if str(test) not in failing_at_base
        ]
    # The base's tests are not expected to cover the change's new code.
    if run.result.ok or (run.tests and _COVERAGE_ERROR.search(output)):
        return []
    error = f"{run.result.summary}\n{output}"
    is_base_ok = session.base_run.result.ok
    return [Problem(_TESTS_COMMAND, _describe_error(error) if is_base_ok else _FAILS_AT_BASE)]


def _describe_error(error: str) -> str:
    is_load_error = _NAME_ERROR.search(error) and "AssertionError" not in error
    return f"{_CANNOT_LOAD if is_load_error else FAILS}:\n{error.strip()}"


def _restore_inline_tests(change: Change) -> dict[str, str]:
    """Return the change's Rust files whose test modules differ, with the base's modules in them."""
    texts = {}
    for file in change.files:
        if file.old and file.new and file.new.endswith(".rs") and not is_test_code(file.new):
            text = change.tree.read_text(file.new)
            modules = _INLINE_TESTS.findall(change.base.read_text(file.old))
            if modules and modules != _INLINE_TESTS.findall(text):
                texts[file.new] = "\n".join([_INLINE_TESTS.sub("", text), *modules])
    return texts


def _update_references(
    change: Change, paths: Collection[str], texts: Mapping[str, str]
) -> dict[str, str]:
    """Return `texts` and the base's tests, updated with the change's renames and imports."""
    code_paths = [path for file in change.files for path in file.paths if path not in paths]
    modules = {word for path in code_paths for word in re.findall(r"\w+", path.rpartition(".")[0])}

    def list_imports(text: str) -> list[str]:
        statements = _IMPORT.findall(text)
        return [s for s in statements if modules & {*re.findall(r"\w+", s)} or "..'" in s]

    def rename(match: re.Match[str]) -> str:
        # A string is a value, unless it is a dotted path such as the target of a mock.
        if re.fullmatch(r"""['"]\w+(\.\w+)+['"]""", match[0]):
            return re.sub(r"\w+", rename, match[0])
        return change.renames.get(match[0], match[0])

    originals = {f.old: f.new or "" for f in change.files if f.old and f.old in paths}
    updated = dict(texts)
    for path, text in {**change.base.read_texts(filter(is_source, originals)), **texts}.items():
        old_imports = list_imports(text)
        new_imports = list_imports(change.tree.read_text(originals.get(path, "")))
        obsolete = [s for s in old_imports if s not in new_imports and new_imports]
        replacement = "\n".join(s for s in new_imports if s not in old_imports)
        result = text
        for statement in obsolete:
            result = re.sub(rf"(?m)^{re.escape(statement)}$", "\0", result)
        result = re.sub(rf"{STRING_LITERAL}|\w+", rename, result)
        result = result.replace("\0", replacement, 1).replace("\0", "")
        updated |= {path: result} if result != text else {}
    return updated
