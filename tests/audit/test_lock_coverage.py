"""Changes that `check` must notice, in new locks and in those of the first release."""

import shutil
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.audit import lock as versions
from evalkit.fingerprints.digest import use_legacy_digests
from helpers.cases import make_case, make_suite, write_files

EVALS = """
import os, pathlib
from helpers.cases import make_case, ek
{}
case = make_case("c", ek.asserts("p", "It holds.", it), world=globals().get("WORLD"))
suite = ek.Suite("s", [case])
"""
FIRST_MATCH = "def it(e):\n for key, value in {}.items():\n  if key in e.final.text: return value"
LAZY_HELPER = "lazy from helper import LIMIT\nit = lambda e: e < LIMIT"
# Each source is completed with the first choice, and then with the second.
RULES = ("dict(a=True, b=False)", "dict(b=False, a=True)")
CHANGES = {
    "lazy from": (LAZY_HELPER, "1", "2"),
    "lazy import": ("lazy import helper\nit = lambda e: e < helper.LIMIT", "1", "2"),
    "frozendict constant": ("D = frozendict(a=@)\nit = lambda e: D[e]", "1", "2"),
    "frozendict world": ("WORLD = {'a': frozendict(b=[@])}\nit = bool", "1", "2"),
    "UserDict": ("import collections as c\nD = c.UserDict(a=@)\nit = lambda e: D[e]", "1", "2"),
    "own Mapping": (
        "import collections.abc as c\nclass M(c.Mapping):\n __len__ = __iter__ = __getitem__ = 0\n"
        "m = M()\nm.n = @\nit = (lambda held: lambda e: held)(m)",
        "1",
        "2",
    ),
    "iterated dict": ("D = @\n" + FIRST_MATCH.format("D"), *RULES),
    "iterated frozendict": ("D = frozendict(@)\n" + FIRST_MATCH.format("D"), *RULES),
    "nested dict": ("D = {'k': @}\n" + FIRST_MATCH.format("D['k']"), *RULES),
    "dict in another module": ("import helper\n" + FIRST_MATCH.format("helper.LIMIT"), *RULES),
    "dict passed on": ("D = @\ndef f(d): return next(iter(d))\nit = lambda e: f(D)", *RULES),
    "captured dict": ("it = (lambda d: lambda e: [*d][0])(@)", *RULES),
    "dict in a partial": (
        "import functools\nit = functools.partial(lambda d, e: list(d), @)",
        *RULES,
    ),
    "dict of an object": (
        "class C:\n def __call__(s, e): return list(s.d)\nit = C()\nit.d = @",
        *RULES,
    ),
    "dict of a class": ("class C:\n D = @\n def m(s, e): return list(s.D)\nit = C().m", *RULES),
    "iterated enum": ("import enum\nE = enum.Enum('E', @)\nit = lambda e: list(E)[0]", *RULES),
    "library object": (
        "import textwrap\nN = @\nW = textwrap.TextWrapper(width=N)\nit = lambda e: W.wrap(e)",
        "1",
        "2",
    ),
    "library object's first setting": (
        "import textwrap\nW = textwrap.TextWrapper(@)\nit = lambda e: W.wrap(e)",
        "",
        "5",
    ),
    "rules that grow": ("D = {'a': @}\nit = lambda e: D.setdefault(e, 0)", "1", "2"),
    "module as a whole": ("import helper\nit = lambda e: getattr(helper, e)", "1", "2"),
}
READS = {
    "open": ("files", "it = lambda e: open('words.txt').read()"),
    "read_text": ("files", "it = lambda e: (pathlib.Path(__file__).parent / 'a').read_text()"),
    "Path.open": ("files", "P = pathlib.Path('a')\ndef it(e):\n file = P.open()\n return file"),
    "helper": (
        "files",
        "def f(path):\n with path.open() as file: return file\nit = lambda e: f(e)",
    ),
    "local import": ("files", "def it(e):\n from os.path import exists\n return exists('a')"),
    "library": ("files", "import sqlite3\nit = lambda e: sqlite3.connect('a')"),
    "environ": ("env", "it = lambda e: os.environ['LIMIT']"),
    "environ.get": ("env", "it = lambda e: os.environ.get('LIMIT')"),
    "alias": ("env", "from os import getenv as get\nit = lambda e: get('LIMIT')"),
    "lazy alias": ("env", "lazy from os import environ\nit = lambda e: 'LIMIT' in environ"),
    "default": ("env", "it = lambda e, variables=os.environ: variables.get('LIMIT')"),
}


def write_project(source, choice=""):
    evals = EVALS.format(source.replace("@", choice))
    write_files(".", {"evals.py": evals, "helper.py": f"LIMIT = {choice or 0}"})


@pytest.fixture
def check(cli):
    return lambda: cli("check", "--only", "lock")


@pytest.fixture
def write_legacy_lock(cli, monkeypatch):
    """Write the lock as the first release did. The golden tests pin its digests."""

    def write_lock():
        with monkeypatch.context() as patch, use_legacy_digests():
            patch.setattr(versions, "_PARTIAL", "")
            assert cli("lock")[0] == 0

    return write_lock


@pytest.mark.parametrize("name", CHANGES)
def test_an_older_lock_passes_and_a_change_is_found_after_locking_again(
    cli, check, write_legacy_lock, name
):
    source, before, after = CHANGES[name]
    write_project(source, before)
    write_legacy_lock()
    code, output = check()
    assert (code, "Run `evalkit lock` once" in output) == (0, True), output
    assert "updated c" in cli("lock")[1]
    code, output = check()
    assert (code, "Run `evalkit lock`" in output) == (0, False), output
    write_project(source, after)
    code, output = check()
    assert (code, "unversioned-change" in output) == (1, True), output
    assert cli("lock")[0] == 1


@pytest.mark.parametrize(
    "use",
    ["D[e]", "D.get(e) and list(e)", "e in D", "any(k in e for k in D)", "sorted(D)", "len(D)"],
)
def test_the_order_of_a_dict_does_not_count_where_it_cannot_matter(cli, check, use):
    write_project(f"D = @\nit = lambda e: {use}", RULES[0])
    cli("lock")
    write_project(f"D = @\nit = lambda e: {use}", RULES[1])
    assert check()[0] == 0


def test_the_first_use_of_a_lazy_import_does_not_change_the_fingerprint(
    monkeypatch, forget_user_modules
):
    write_project(LAZY_HELPER, "1")
    monkeypatch.syspath_prepend(".")
    import evals

    ek.lock(evals.suite)
    assert evals.it(0)
    assert ek.check(evals.suite, only="lock") == ek.Audit({"lock": "1 case and 1 grader"})


@pytest.mark.parametrize("name", READS)
def test_an_undeclared_read_is_a_finding_except_in_an_older_lock(
    cli, check, write_legacy_lock, name
):
    kind, source = READS[name]
    write_project(source)
    write_legacy_lock()
    assert check()[0] == 0
    assert "depends_on" in cli("lock")[1]
    code, output = check()
    assert code == 1
    assert "undeclared-dependency" in output
    assert f"depends_on({kind}=" in output


@pytest.mark.parametrize(
    "source",
    [
        "async def it(driver):\n chat = driver.open()\n await driver.open(sender='a').send('b')",
        "def it(e):\n with open('log', 'a') as log: log.write(e)",
        "def it(e, open=len): return open(e) and e.environ",
        "def open(e): return e\nit = lambda e: open(e)",
        "it = ek.depends_on(env=())(lambda e: os.environ['API_KEY'])",
    ],
)
def test_other_code_needs_no_declaration(cli, check, source):
    write_project(source)
    cli("lock")
    assert check()[0] == 0


def test_a_declaration_needs_no_new_version_and_covers_the_content(cli, check, monkeypatch):
    source = "def it(e): return open('data/words.txt').read() + os.environ['LIMIT']"
    write_files(".", {"evals.py": EVALS.format(source), "data/words.txt": "a\n"})
    monkeypatch.setenv("LIMIT", "1")
    cli("lock")
    write_files(".", {"evals.py": EVALS.format(f"@ek.depends_on(files='data')\n{source}")})
    assert "depends_on(env=" in check()[1]
    write_files(
        ".", {"evals.py": EVALS.format(f"@ek.depends_on(files='data', env='LIMIT')\n{source}")}
    )
    assert "lock-outdated" in check()[1]
    assert cli("lock")[0] == check()[0] == 0

    Path("data/words.txt").write_bytes(b"a\r\n")
    assert check()[0] == 0
    Path("data/words.txt").write_bytes(b"b\n")
    assert "unversioned-change" in check()[1]
    cli("lock", "--amend", "c")
    monkeypatch.setenv("LIMIT", "2")
    assert "unversioned-change" in check()[1]


def test_a_declared_file_counts_as_it_is_now():
    Path("words.bin").write_bytes(b"\xff")
    inner = ek.depends_on(files=["words.bin"])(lambda e: Path("words.bin").read_bytes() == e)
    grader = make_case("c", ek.asserts("p", "It holds.", lambda e: inner(e))).grader
    before = grader.fingerprint().digest
    Path("words.bin").write_bytes(b"\xff\xfe")
    assert grader.fingerprint().digest != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs files= or env="),
        ({"files": "missing.txt"}, "missing.txt, which is not a file"),
        ({"files": 3}, "must be a path"),
        ({"env": ()}, "decorates a def or a lambda"),
    ],
)
def test_an_invalid_declaration_is_rejected(arguments, message):
    with pytest.raises(ek.ConfigError, match=message):
        ek.depends_on(**arguments)(len)


@pytest.mark.parametrize("marker", ["evalkit.toml", "notes.txt"])
@pytest.mark.parametrize(
    "path",
    [
        "os.path.join(os.path.dirname(__file__), 'words.txt')",
        "pathlib.Path(__file__).with_name('words.txt')",
        "{'paths': [os.path.dirname(os.path.abspath(__file__))], __file__: 'words.txt'}",
    ],
)
def test_a_path_from_dunder_file_is_the_same_in_another_checkout(
    cli, check, monkeypatch, tmp_path, marker, path
):
    source = EVALS.format(f"WORLD = P = {path}\nit = lambda e: P")
    write_files("first", {"evals.py": source, marker: ""})
    monkeypatch.chdir("first")
    cli("lock")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "other" / "second"))
    assert check()[0] == 0
    write_files(".", {"evals.py": source.replace("words", "other words")})
    assert check()[0] == 1


def test_a_file_beside_the_module_can_be_declared_in_another_checkout(
    cli, check, monkeypatch, tmp_path
):
    path = "P = os.path.join(os.path.dirname(__file__), 'words.txt')\n"
    predicate = "def it(e): return open(P).read()"
    write_files("first", {"evals.py": EVALS.format(path + predicate), "words.txt": "a"})
    monkeypatch.chdir("first")
    cli("lock")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "second"))
    output = check()[1]
    assert ("undeclared-dependency" in output, "unversioned-change" in output) == (True, False)
    write_files(".", {"evals.py": EVALS.format(f"{path}@ek.depends_on(files=P)\n{predicate}")})
    assert cli("lock")[0] == 0
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "third"))
    assert check()[0] == 0


@pytest.mark.parametrize("episode", ["direct", "scripted", "workflow", "simulated-user"])
def test_a_scaffold_is_locked_only_when_every_todo_is_replaced(cli, check, episode):
    write_files(".", {"evals/__init__.py": "from evals.draft import case as suite"})
    assert cli("new", "draft", "--episode", episode)[0] == 0
    path = Path("evals/draft.py")
    for placeholder in ("TODO: a short", "TODO: what happens", "TODO: what a", "TODO"):
        code, output = cli("lock")
        assert (code, "draft/v1 was not locked" in output) == (0, True), output
        assert "/v1" not in Path("evalkit.lock").read_text()
        assert check()[0] == 1
        path.write_text(path.read_text().replace(placeholder, "text"))
    assert cli("lock")[0] == check()[0] == 0


def test_a_todo_does_not_unlock_a_case_and_a_check_may_look_for_one():
    ek.lock(make_suite(make_case("c", ek.omits("TODO"), ek.contains("TODO: buy milk"))))
    with pytest.raises(ek.LockRefused, match="episode of case c/v1 changed"):
        ek.lock(make_suite(make_case("c", prompt="TODO")))
