"""The tests in a source file, and the assertions in a test that can fail."""

import keyword
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from evalkit._utils.records import frozen
from evalkit.gate.syntax import get_suffix, is_test_code, strip_comments, strip_strings, tokenize

ASSERTION = re.compile(
    r"(?i)assert|expect(?!ed)|should|raises|warns|verify|(?<![a-z])(?:check|fail|must)|\bthrow\b"
    r"|\braise\b|panic|require\.|\bt\.(?:error|fatal|is|ok|true|false|equal|deep|throws|plan)"
    r"|\bt\.(?:not|same|strict|match|pass|rejects)"
)
_PYTHON_TEST_FILE = re.compile(r"(^|/)(test[^/]*|[^/]*_test)\.py$")
_TITLE = r"""(?P<quote>["'`])(?P<name>(?:\\.|(?!(?P=quote))[^\\\n])*)(?P=quote)"""
_SCRIPT_HEADER = (
    r"(?<![\w.$])(?:t\.)?[xf]?(?:it|test)(?:\.(?!describe|step)\w+)*"
    rf"(?:\(\s*\[(?s:.{{0,4000}}?)\]\s*\)|\([\w.]*\))?\(\s*{_TITLE}"
)
_GAP = r"(?s:.{0,600}?)"
_HEADERS = {
    "py": r"(?m)^[ \t]*(?:async )?def (?P<name>test\w*)",
    "go": r"(?m)^func (?:\([^)]*\) )?(?P<name>(?:Test|Fuzz|Example)(?!Main\()\w*)\(",
    "rs": rf"#\[(?:\w+::)?(?:test|rstest)\b{_GAP}\bfn (?P<name>\w+)",
    "rb": rf"(?m)^[ \t]*(?:def (?P<method>test_\w+)|x?(?:it|test)[ (]{_TITLE})",
    "bats": rf"@test {_TITLE}",
    "cs": rf"\[(?:Fact|Theory|Test|TestMethod)\b{_GAP}(?:void|Task) (?P<name>\w+)",
    "java kt": rf"@(?:Parameterized)?Test\b{_GAP}(?:void|fun) (?P<name>\w+|`[^`]+`)",
    "php swift": r"\bfunc(?:tion)? (?P<name>test\w*)",
    "c cc cpp": r"\bTEST(?:_[FP])?\((?P<name>\w+,\s*\w+)",
    "js jsx mjs cjs ts tsx mts cts dart": _SCRIPT_HEADER,
}
_HEADER_BY_SUFFIX = {suffix: header for key, header in _HEADERS.items() for suffix in key.split()}
_TOP_LEVEL = re.compile(r"(?m)^(?:class (\w+)(\(\s*(?!object\b)\w)?|[^\s#@)\]])")
_REBOUND = re.compile(r"(?m)^(?:del[ \t]+(test\w*)|(test\w*)[ \t]*=(?![^\n]*\2))")
_LOCAL = re.compile(r"\b(\w+)\s*(?::=|=(?![=>]))|\b(?:as|for)\s+(\w+)|\A\(([^)]*)\)")
# These differ between two ways of writing the same test.
_BOILERPLATE = re.compile(
    r"(?:assert|expect|raises|\w*[eE]qual|to[A-Z]).*|self|pytest|mark|parametrize|ids|function|const"
    r"|let|var|new|void|t|T|testing|len|list|str|\W+"
)
_BLOCK = r".*+(?:\n(?:\1[ \t].*|[ \t]*$))*+"
_CATCHES_ALL = r"[^:\n]*\b(?:AssertionError|(?:Base)?Exception)\b"
# A match is dead code unless its `handler` group asserts or rethrows.
_DEAD_CODE = (
    rf"(?m)^([ \t]*)try:{_BLOCK}\n\1except(?:{_CATCHES_ALL}[^:\n]*)?:(?P<handler>{_BLOCK})",
    rf"(?m)^([ \t]*)(?:with [\w.]*suppress\({_CATCHES_ALL}|if (?:False|0):){_BLOCK}(?P<handler>)",
    r"(?s)\btry\s*\{.{0,4000}?\}\s*catch\s*(?:\([^)]*\))?\s*\{(?P<handler>[^}]*)\}",
    r"\bif\s*\(?\s*(?:false|0)\s*(?:\)?\s*\{[^}]*\}|\).*)(?P<handler>)",
)
_SIGNATURE = r"\A[^\n]*?(?:\{|\)(?: *->[^:\n]*)?:)"
_RETURN = r"(?:if ?\(?[tT]rue\)?\s*[:{]?\s*)?return\b[ ;]*(?:None)?$"
_VACUOUS = re.compile(
    r"\W*(?:self )?\W*(?:assert\w*|expect)(?: !| \. (?!fail)\w+)? "
    r"(?:(?P<operand>.+) (?:={2,3} |is |\. to(?:Be|Equal) )?(?P=operand)"
    r'|.* (?:or|\|\|) [tT]rue(?: "")?|(?:[tT]rue|[1-9][\W\d]*)(?: \. \w+)?(?: "")?)'
)
_TUPLE_ASSERTION = re.compile(r'\s*assert \((?:[^()]|\([^()]*\))*,\s*f?""\s*\)\s*$')


@frozen(slots=False, eq=False)
class SourceTest:
    """A test function. `marks` are its decorators, and `body` starts right after its name.

    `is_collected` is false if a runner would not find it, given its file's or class's name.
    """

    path: str
    class_name: str
    name: str
    marks: str
    header: str
    body: str
    is_collected: bool

    def __str__(self) -> str:
        return "::".join(filter(None, (self.path, self.class_name, self.name)))

    @property
    def text(self) -> str:
        return self.marks + self.header + self.body

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        return tuple(tokenize(self.marks + self.body))

    @cached_property
    def terms(self) -> frozenset[str]:
        """The names and literals that a rewrite of the same test is likely to keep."""
        local_names = re.findall(r"\w+", " ".join(map(" ".join, _LOCAL.findall(self.body))))
        terms = {*self.tokens, *tokenize(self.header)} - {*local_names, *keyword.kwlist[3:]}
        terms -= {"it", "test", self.name, *tokenize(f'"{self.name}"')}
        return frozenset(term for term in terms if not _BOILERPLATE.fullmatch(term))

    @property
    def is_inherited(self) -> bool:
        """Whether it is in a mixin, and so runs once for each subclass."""
        return bool(self.class_name) and (not self.is_collected or "Mixin" in self.class_name)

    @property
    def is_empty(self) -> bool:
        return not re.search(r"\b(?!(?:function|async|print|log)\b)\w+\s*\(", self.body)

    def list_assertions(self, helpers: Collection[str]) -> list[str]:
        """Return the assertions, and calls of `helpers`, that are reachable and can fail."""
        body = self.body
        for pattern in _DEAD_CODE:
            body = re.sub(pattern, lambda m: m[0] if ASSERTION.search(m["handler"]) else "", body)
        indent = re.search(r"\n([ \t]*)\S|$", body)
        body = re.split(rf"(?m)(?:^{indent and indent[1]}|\A[^{{\n]*\{{ *){_RETURN}", body)[0]
        body = re.sub(r"(?<=[(\[,\\])[ \t]*\n\s*|\n[ \t]*(?=[)\].])", " ", body)
        assertions = []
        for statement in re.split(r"[\n;]", re.sub(_SIGNATURE, "", body)):
            code, tokens = strip_strings(statement), " ".join(tokenize(statement))
            is_helper_call = any(name in helpers for name in re.findall(r"\b(\w+)\s*\(", code))
            is_vacuous = len(code) < 500 and (
                _VACUOUS.fullmatch(tokens) or _TUPLE_ASSERTION.match(code)
            )
            if (is_helper_call or ASSERTION.search(code)) and not is_vacuous:
                assertions.append(tokens)
        return assertions


def parse_source_tests(path: str, text: str) -> list[SourceTest]:
    """Return the tests in a file. In Python, a later test replaces one of the same name."""
    suffix, code = get_suffix(path), strip_comments(path, text.replace("\r\n", "\n"))
    headers = list(re.finditer(_HEADER_BY_SUFFIX[suffix], code))
    rebound = {first or second for first, second in _REBOUND.findall(code)}
    top_levels = (
        list(_TOP_LEVEL.finditer(code))[::-1] if suffix == "py" and "class " in code else []
    )
    tests, parent = {}, None
    for index, header in enumerate(headers):
        name = header["name"] or header.groupdict().get("method") or ""
        marks, class_name = _extract_marks(code, header.start()), ""
        is_collected = suffix != "go" or path.endswith("_test.go")
        if suffix == "py":
            while top_levels and top_levels[-1].start() <= header.start():
                parent = top_levels.pop()
            is_collected = bool(_PYTHON_TEST_FILE.search(path))
            if "fixture" in marks.partition("(")[0] or name in rebound:
                continue
            if parent and parent[1]:
                class_name, marks = parent[1], _extract_marks(code, parent.start()) + marks
                is_collected &= class_name.startswith("Test") or bool(parent[2])
            elif header[0][0] in " \t":
                continue
        end = headers[index + 1].start() if index + 1 < len(headers) else len(code)
        body = _extract_body(code, header, end)
        test = SourceTest(path, class_name, name, marks, header[0], body, is_collected)
        tests[str(test) if suffix == "py" else index] = test
    return list(tests.values())


def can_contain_tests(path: str) -> bool:
    suffix = get_suffix(path)
    return suffix in _HEADER_BY_SUFFIX and (is_test_code(path) or suffix == "rs")


def _extract_body(code: str, header: re.Match[str], end: int) -> str:
    """Return the rest of the header's line, and the lines that are indented under it."""
    line = code[code.rfind("\n", 0, header.start()) + 1 : header.end()]
    dedented_line = rf"\n[ \t]{{0,{len(line) - len(line.lstrip())}}}[^\s){{}}\]]"
    return re.split(dedented_line, code[header.end() : end], maxsplit=1)[0].rstrip()


def _iterate_lines_above(code: str, offset: int) -> Iterator[str]:
    end = code.rfind("\n", 0, offset) + 1
    while end > 0:
        start = code.rfind("\n", 0, end - 1) + 1
        yield code[start:end]
        end = start


def _extract_marks(code: str, offset: int) -> str:
    """Return the decorators or attributes above `offset`, each of which may span lines."""
    lines: list[str] = []
    line_count = depth = 0
    for line in _iterate_lines_above(code, offset):
        depth += sum(map(line.count, ")]")) - sum(map(line.count, "(["))
        lines.append(line)
        if depth > 0 and len(lines) < 500:
            continue
        if not line.strip().startswith(("@", "#[", "[")):
            break
        line_count = len(lines)
    return "".join(reversed(lines[:line_count]))
