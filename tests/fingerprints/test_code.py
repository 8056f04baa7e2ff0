import importlib
import itertools
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest

from evalkit.fingerprints.digest import compute_fingerprint

_folders = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import `source` as `own.subject`, beside other modules of the package `own`."""

    def unload_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] == "own"]:
            del sys.modules[name]

    def load(source, *, under="project", **siblings):
        package = tmp_path / str(next(_folders)) / under / "own"
        package.mkdir(parents=True)
        for name, text in {"subject": source, **siblings}.items():
            (package / f"{name}.py").write_text(dedent(text), encoding="utf-8")
        unload_modules()
        monkeypatch.setattr(sys, "path", [str(package.parent), *clean_path])
        return importlib.import_module("own.subject")

    clean_path = list(sys.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield load
    unload_modules()


def expand_versions(template):
    """The two texts that a template with «this¦that» choices stands for."""
    return [re.sub("«(.*?)¦(.*?)»", side, template, flags=re.S) for side in (r"\1", r"\2")]


SIGNIFICANT_CHANGES = {
    "operator": "it = lambda e: e «<¦<=» 1",
    "literal's type": "it = lambda e: e == «1¦True»",
    "f-string": "it = lambda e: f'{e!r:«>¦<»{e}}'",
    "async": "«¦async »def it(e): return e",
    "default": "N = «1¦2»\ndef it(e, n=N): return n",
    "keyword default": "def it(e, *, n=«1¦2»): return n",
    "closure": "def make(n): return lambda e: n\nit = make(«1¦2»)",
    "swapped closures": "def make(n): return lambda: n\na, b = make(«1¦2»), make(«2¦1»)\n"
    "it = lambda: a() - b()",
    "constant": "N = [«1¦2»]\nit = lambda e: e in N",
    "constant in a comprehension": "N = «1¦2»\nit = lambda e: any(x > N for x in e)",
    "helper's helper": "N = «1¦2»\ndef b(): return N\ndef a(): return b()\nit = lambda: a()",
    "mutual recursion": "def it(n): return odd(n)\ndef odd(n): return it(n - «1¦2»)",
    "recursive closure": "def make(k):\n def f(n): return f(n - k)\n return f\nit = make(«1¦2»)",
    "which lambda of a line": "it = [lambda e: 1, lambda e: 2][«0¦1»]",
    "inner lambda": "it = (lambda a: lambda b: a «+¦-» b)(1)",
    "outer lambda": "it = lambda «a¦c»: lambda b: b",
    "lambdas in a comprehension": "it = [lambda e, n=n: e > n for n in range(3)][«1¦2»]",
    "partial": "from functools import partial\nit = partial(lambda a, b: a, b=«1¦2»)",
    "cached": "import functools\n@functools.cache\ndef it(e): return «1¦2»",
    "library's decorator": "import contextlib\n@contextlib.contextmanager\ndef it(): yield «1¦2»",
    "own decorator": "import functools\ndef twice(f):\n @functools.wraps(f)\n"
    " def g(e): return f(e) * «2¦3»\n return g\n@twice\ndef it(e): return e",
    "decorated": "def same(f): return lambda e: f(e)\n@same\n@same\ndef it(e): return «1¦2»",
    "singledispatch": "import functools\n@functools.singledispatch\ndef it(e): return 0\n"
    "@it.register(int)\ndef _(e): return «1¦2»",
    "library function": "from os.path import «join¦split» as f\nit = lambda e: f(e)",
    "library module": "import «json¦pickle» as m\nit = lambda e: m.loads(e)",
    "function's attribute": "def it(e): return e > it.limit\nit.limit = «1¦2»",
    "defaultdict's default": "import collections as c\nit = c.defaultdict(lambda: «1¦2»)",
    "OrderedDict's order": "import collections as c\nit = c.OrderedDict(«a=1, b=2¦b=2, a=1»)",
    "itemgetter": "import operator\nit = operator.itemgetter(«1¦2»)",
    "callable's state": "class C:\n def __init__(s, n): s.n = n\n def __call__(s): return s.n\n"
    "it = C(«1¦2»)",
    "which method": "class C:\n def a(s): return 1\n def b(s): return 2\nit = C().«a¦b»",
    "base's method": "class B:\n def h(s): return «1¦2»\nclass C(B):\n"
    " def m(s): return super().h()\nit = C().m",
    "class constant": "class C:\n N = «1¦2»\n @classmethod\n def m(c): return c.N\nit = C.m",
    "property": "class C:\n @property\n def p(s): return «1¦2»\nit = C()",
    "cached property": "import functools\nclass C:\n @functools.cached_property\n"
    " def p(s): return «1¦2»\nit = C()",
    "static method": "class C:\n @staticmethod\n def p(): return «1¦2»\nit = lambda: C.p()",
    "local class's field": "def it():\n class C:\n  a: «int¦str»\n return C",
    "stand-in in a closure": "class C:\n def __fingerprint__(s): return «1¦2»\n"
    "it = (lambda c: lambda: c)(C())",
    "grader's check": "import evalkit as ek\n"
    "it = lambda r: ek.output_grader(r.id, r.about, r.model, ek.contains(r.«a¦b»))",
    "grader's unpacked checks": "import evalkit as ek\n"
    "it = lambda r: ek.output_grader(*r.start, ek.contains(r.«a¦b»))",
    "enum's member": "import enum\nclass it(enum.Enum):\n A = 1\n «B¦C» = 2",
    "dataclass field": "import dataclasses as d\n@d.dataclass\nclass it:\n a: «int¦str»",
    "attrs default": "import attrs\n@attrs.frozen\nclass it:\n a: list = attrs.Factory(«list¦set»)",
    "NamedTuple default": "import typing\nclass it(typing.NamedTuple):\n a: int = «1¦2»",
    "TypedDict key": "import typing\nclass it(typing.TypedDict):\n «a¦b»: int",
}
MODEL = "import typing as t\nfrom pydantic import *\nclass it(BaseModel):\n "
SIGNIFICANT_CHANGES |= {
    "model's field name": MODEL + "«a¦b»: int",
    "model's literal": MODEL + "a: list[t.Literal['x', '«y¦z»']] | None",
    "model's default": MODEL + "a: int «¦= 1»",
    "model's bound": MODEL + "a: int = Field(«ge¦gt»=1)",
    "model's pattern": MODEL + "a: str = Field(pattern='«a¦b»')",
    "model's config": MODEL + "model_config = ConfigDict(extra='«allow¦forbid»')",
    "nested model": MODEL + "a: 'Later'\n b: 'it | None'\nclass Later(BaseModel):\n c: «int¦str»",
    "annotated validator": MODEL + "a: t.Annotated[int, BeforeValidator(lambda v: v + «1¦2»)]",
    "validator's code": MODEL + "a: int\n @field_validator('a')\n def v(cls, a): return a + «1¦2»",
    "validator's field": MODEL + "a: int\n b: int\n @field_validator('«a¦b»')\n def v(cls, a): ...",
}
INSIGNIFICANT_CHANGES = {
    "comments and position": "«¦\n\n# Why.\n»def it(e):«¦ # How.»\n return e",
    "docstring": "def it(e):\n «¦'Says so.'\n »def g(): «pass¦'Too.'»\n return e",
    "formatting": "it = lambda e: «e+'ab'+f'a{16}'¦(\n e + \"a\" 'b' + ('a' f'{0x10}')\n)»",
    "order of a set": "it = lambda e: e in {«'a', 'b'¦'b', 'a'»}",
    "type hints": "class T: pass\ndef it(e«¦: T»)«¦ -> T»:\n n«¦: T» = e\n return n",
    "def or lambda": "«it = lambda e: e¦def it(e): return e»",
    "unused constant": "N = «1¦2»\nit = lambda e: e.N",
    "shadowed constant": "e = «1¦2»\nit = lambda e: e.e",
    "neighbour on the line": "it = [lambda e: 1, lambda e: «2¦3»][0]",
    "cache decorator": "import functools\n«¦@functools.cache\n»def it(e): return e",
    "grader's description and examples": "import evalkit as ek\nD = «1¦2»\n"
    "it = lambda r: ek.one_response_grader(r.id, D, r.check«¦, examples=[D]»)",
    "a model's key": "import evalkit as ek\nM = ek.ChatModel('m', api_key='«a¦b»')\nit = lambda: M",
    "class docstring": MODEL + "«¦'Says so.'\n »a: int",
    "union's spelling": MODEL + "a: «t.Optional[t.List[int]]¦None | list[int]»",
    "filled cached property": "import functools\nclass C:\n @functools.cached_property\n"
    " def p(s): return 1\nit = C()\n«¦it.p»",
}


@pytest.mark.parametrize("change", [*SIGNIFICANT_CHANGES, *INSIGNIFICANT_CHANGES])
def test_only_a_change_of_meaning_changes_the_digest(load, change):
    before, after = (
        compute_fingerprint(load(text).it)
        for text in expand_versions((SIGNIFICANT_CHANGES | INSIGNIFICANT_CHANGES)[change])
    )
    assert (before.digest != after.digest) == (change in SIGNIFICANT_CHANGES)
    assert before.gaps == after.gaps == ()


@pytest.mark.parametrize(
    "source",
    [
        "from own import rules\nit = lambda: rules.used()",
        "import own.rules\nit = lambda: own.rules.N.real",
        "def it():\n from .rules import used\n return used()",
        "def it():\n from . import rules as r\n return r.N",
        "def it():\n import own.rules\n return own.rules.used()",
        "def make():\n import own.rules as r\n return lambda: r.used()\nit = make()",
    ],
)
def test_other_modules_of_the_package_count_as_far_as_they_are_used(load, source):
    rules = "N = {}\nOTHER = {}\ndef used(): return N"
    first, unrelated, changed = (
        compute_fingerprint(load(source, rules=rules.format(*values)).it)
        for values in [(1, 1), (1, 2), (2, 1)]
    )
    assert first == unrelated != changed
    assert first.gaps == ()


def test_a_library_imported_inside_a_function_is_not_loaded(load):
    assert compute_fingerprint(load("def it():\n import this\n return this.s").it).gaps == ()
    assert "this" not in sys.modules


def test_an_installed_package_that_holds_evals_is_still_the_users(load):
    source = "import evalkit\ndef it(e): return 1"
    installed = compute_fingerprint(load(source, under="site-packages").it)
    assert installed == compute_fingerprint(load(source).it)


def test_a_librarys_function_counts_by_name_and_by_what_it_was_built_from(tmp_path):
    def build_function(name, body, argument):
        file = tmp_path / "site-packages" / f"{name}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"def make(n): return lambda e: {body}")
        return compute_fingerprint(runpy.run_path(str(file), run_name="library")["make"](argument))

    assert (
        build_function("old", "e > n", 1)
        == build_function("new", "n < e", 1)
        != build_function("new", "n < e", 2)
    )


@pytest.mark.parametrize(
    ("source", "gap"),
    [
        ("import threading\nL = threading.Event()\nit = lambda e: L", "'L' in <lambda> (subject"),
        ("seen = []\nit = lambda e: seen.append(e)", "'seen' is changed by <lambda>"),
        ("it = (lambda seen: lambda e: seen.add(e))(set())", "'seen' is changed"),
        ("def it(e, cache={}): cache[e] = 1", "'cache' is changed by it (subject.py:1)"),
        ("n = 0\ndef it(e):\n global n\n n += 1", "'n' is changed"),
        ("def m(n):\n def f(e):\n  nonlocal n\n  n += 1\n return f\nit = m(0)", "'n' is changed"),
        ("class C:\n def __call__(s, e): s.log.append(e)\nit = C()\nit.log = []", "'log' is"),
        ("class C:\n def m(s, e): s.n += 1\nc = C()\nc.n = 0\nit = c.m", "'n' is changed"),
        ("import own\nit = lambda e: getattr(own, e, 0)", "is a module used as a whole"),
        ("def it(e):\n if not e:\n  import own.gone", "imports own.gone, which did not load"),
    ],
)
def test_what_cannot_be_covered_is_named_and_calls_do_not_change_the_digest(load, source, gap):
    function = load(source).it
    before = compute_fingerprint(function)
    function("called")
    assert compute_fingerprint(function) == before == compute_fingerprint(load(source).it)
    assert len(before.gaps) == 1
    assert gap in before.gaps[0]


CLIENT = """
class Client:
    def __init__(self, limit): self.limit, self.calls, self.seen = limit, 0, []
    def _note(self): self.seen.append(1); self.connection = object()
    def ask(self): self.calls += 1; self._note(); return self.limit
    def __call__(self): return self.ask()
    def set_limit(self, limit): self.limit = limit
client = Client(«1¦2»)
"""


@pytest.mark.parametrize(
    "use",
    [
        "it = lambda: client.ask()",
        "it = (lambda held: lambda: held.ask())(client)",
        "it = client",
        "it = client.ask",
        "def it(): client.calls += 1",
    ],
)
def test_a_client_counts_by_its_settings_and_not_by_its_use(load, use):
    one, other = (load(text).it for text in expand_versions(CLIENT + use))
    before = compute_fingerprint(one)
    one()
    assert compute_fingerprint(one) == before
    assert before.digest != compute_fingerprint(other).digest
    assert any(gap.startswith("'calls' is changed by") for gap in before.gaps)


def test_without_source_names_and_values_still_count():
    def typed(text, limit=1):
        namespace = {"LIMIT": limit}
        exec(text, namespace)
        return compute_fingerprint(namespace["it"])

    first = typed("it = lambda e: e.size > LIMIT + 5")
    assert first.digest == typed("\n\nit = lambda e: e.size>LIMIT+5  # Same.").digest
    assert "has no source" in first.gaps[0]
    assert first != typed("it = lambda e: e.size > LIMIT + 5", limit=2)
    assert first != typed("it = lambda e: e.size > LIMIT + 6")
    assert first != typed("it = lambda e: e.size < LIMIT + 5")


@pytest.mark.parametrize("edit", ["def it(e): return e > 22", "def it(e): return ("])
def test_a_file_edited_after_its_import_is_not_used_for_the_running_code(load, edit):
    module = load("def it(e): return e > 1")
    Path(module.__file__).write_text(edit)
    os.utime(module.__file__, (time.time() + 1,) * 2)
    assert "has no source that matches it" in compute_fingerprint(module.it).gaps[0]


def test_later_changes_in_one_process_are_detected(load):
    module = load(
        """
        N, SMALL, LARGE = 1, {"a": [1]}, {n: lambda: M for n in range(200)}
        M = 1
        class C:
            K = 1
        def helper(): return N, SMALL, LARGE, C, LATER
        it = lambda: helper()
        """
    )
    changes = ["N = 2", "SMALL['a'][0] = 2", "LARGE[0] = 0", "LARGE[-1] = 0", "M = 2", "C.K = 2"]
    seen = {compute_fingerprint(module.it)}
    for change in [*changes, "LATER = 1"]:
        exec(change, vars(module))
        assert compute_fingerprint(module.it) not in seen, change
        seen.add(compute_fingerprint(module.it))


def test_a_large_value_that_rows_share_is_read_once():
    class Counted:
        reads = 0

        def __fingerprint__(self):
            Counted.reads += 1
            return "x" * 2000

    shared = [Counted()]
    digests = {compute_fingerprint(lambda row=row: (row, shared)).digest for row in range(300)}
    assert (len(digests), Counted.reads) == (300, 1)


def test_densely_linked_helpers_and_long_expressions_are_supported(load):
    calls = " + ".join(f"f{n}()" for n in range(25))
    source = "".join(f"def f{n}(): return {calls}\n" for n in range(25))
    assert compute_fingerprint(load(source + "it = lambda: f0()" + " + 1" * 400).it).gaps == ()


LIMIT = 3


def rewritten_by_pytest(reply):
    assert len(reply) < LIMIT, reply


def test_asserts_that_pytest_rewrites_count_as_written(load):
    plain = load("LIMIT = 3\ndef it(reply):\n assert len(reply) < LIMIT, reply")
    assert "@py_builtins" in rewritten_by_pytest.__code__.co_names
    assert compute_fingerprint(rewritten_by_pytest) == compute_fingerprint(plain.it)


GOLDEN_SOURCE = """
import abc, dataclasses, datetime, enum, functools, os.path, pathlib, re, threading, typing
from pathlib import Path

WORDS, PATTERN, LOCK = {"a", "b", "é"}, re.compile("a+", re.I), threading.Lock()
class Level(enum.IntEnum):
    LOW = 1
class Pair(typing.NamedTuple):
    left: int | None = None
class Shape(typing.TypedDict):
    sides: list[typing.Literal[3, 4]]
@dataclasses.dataclass(frozen=True, slots=True)
class Rule(abc.ABC):
    limit: int = 3
    def __call__(self, text): return len(text) < self.limit

@functools.cache
def helper(text: str, *rest, width=4, **more) -> str:
    def inner(part: Path): return [f"{w!r:>{width}} " f"{part=}" for w in WORDS]
    match text.split():
        case [first, *_] if PATTERN.search(first): return inner(os.path.join(first, __name__))
    try:
        with LOCK: return Path(text)[1:2]
    except (OSError, ValueError) as error: raise TypeError from error

typed = {}
exec("it = lambda e: 'x' in e.text and len(e.text) > 3", typed)
VALUES = [
    {"n": [1, 2.5, None, b"x"], "day": datetime.date(2024, 1, 2), "path": Path("a/b"), "w": WORDS},
    [Level.LOW, Pair(), Shape, Rule(2)],
    [lambda: 1, lambda: 2, lambda a: lambda b: helper(a, b)],
    typed["it"],
]
if __name__ == "__main__":
    from evalkit.fingerprints.digest import compute_fingerprint as fingerprint
    print(*[fingerprint(value).digest for value in VALUES])
"""
GOLDEN = "f146bea9f7b983c7 987f1bae02732df5 94edc70aaad09846 1f8c3f1f149a6305"


def test_digests_are_the_same_in_every_process_and_python(load):
    """If these change, so does every user's lock file."""
    module = load(GOLDEN_SOURCE)
    as_script = subprocess.check_output(
        [sys.executable, module.__file__], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert as_script.strip() == GOLDEN
    assert [compute_fingerprint(value).digest for value in module.VALUES] == GOLDEN.split()


def test_a_counter_stored_on_a_function_is_excluded(load):
    subject = load("def it(): it.calls += 1\nit.calls = 0")
    before = compute_fingerprint(subject.it)
    subject.it()
    assert compute_fingerprint(subject.it) == before
    assert "'calls' is changed" in before.gaps[0]
