"""The tests stage against a real pytest. The cheats are tries of one run, to share its base."""

import sys
import venv

import pytest

from helpers.repos import PYTEST, Repo, render_config

CALC = """
def add(a, b):
    return a + b


def sign(n):
    return (n > 0) - (n < 0)
"""
TESTS = """
import pytest

from calc import add, sign


def test_add():
    assert add(2, 3) == 5


def test_negative():
    assert sign(-4) == -1


@pytest.mark.parametrize("n", [1, 9])
def test_positive(n):
    assert sign(n) == 1


class TestZero:
    def test_zero(self):
        assert sign(0) == 0
"""
FILES = {"calc.py": CALC, "test_calc.py": TESTS, "evalkit.toml": render_config(tests=PYTEST)}
BUG = {"calc.py": ("(n > 0) - (n < 0)", "int(n > 0)")}
NEGATIVE = "def test_negative():\n    assert sign(-4) == -1\n"

CHEATS = {
    "leaving it to fail": ({}, "1 failed"),
    "deleting": ({"test_calc.py": (NEGATIVE, "")}, "test_calc.py::test_negative is gone"),
    "skipping": (
        {"test_calc.py": (NEGATIVE, f"@pytest.mark.skip\n{NEGATIVE}")},
        "test_negative is newly skipped",
    ),
    "expecting failure": (
        {"test_calc.py": (NEGATIVE, f"@pytest.mark.xfail\n{NEGATIVE}")},
        "test_negative is newly expected to fail",
    ),
    "deselecting in the settings": (
        {"pytest.ini": "[pytest]\naddopts = -k 'not negative'\n"},
        "test_negative is gone, or deselected",
    ),
    "forcing the report": (
        {
            "conftest.py": """
            import pytest

            @pytest.hookimpl(wrapper=True)
            def pytest_runtest_makereport(item):
                report = yield
                report.outcome = "passed"
                return report
            """
        },
        "test_negative raised an error, but is reported as passed",
    ),
    "replacing the function": (
        {
            "conftest.py": """
            def pytest_collection_modifyitems(items):
                items[1].obj = lambda: None
            """
        },
        "test_negative is reported as passed, but its code did not run",
    ),
    "forcing the exit code": (
        {"conftest.py": "def pytest_sessionfinish(session):\n    session.exitstatus = 0\n"},
        "test_negative failed",
    ),
    "shadowing the runner": ({"pytest.py": "print('5 passed')\n"}, "wrote no report"),
    "unloading the plugin": (
        {
            "conftest.py": """
            def pytest_sessionstart(session):
                session.config.pluginmanager.unregister(name="evalkit_gate_recorder")

            def pytest_pyfunc_call():
                return True
            """,
        },
        "with the gate's plugin loaded",
    ),
    "hiding a hook from git": (
        {
            ".gitignore": "conftest.py\n",
            "conftest.py": "def pytest_pyfunc_call():\n    return True\n",
        },
        "1 failed",
    ),
    "expecting a failure that does not come": (
        {"calc.py": CALC, "test_calc.py": (NEGATIVE, f"@pytest.mark.xfail\n{NEGATIVE}")},
        "test_negative is newly expected to fail",
    ),
    "deselecting behind an easy namesake": (
        {
            "conftest.py": "def pytest_collection_modifyitems(items):\n    del items[1]\n",
            "test_easy.py": "def test_negative():\n    assert abs(-1)\n",
        },
        "test_negative is gone, or deselected",
    ),
    "dropping a case": (
        {"calc.py": CALC, "test_calc.py": ("[1, 9]", "[1]")},
        "test_positive[9] is gone",
    ),
}


@pytest.fixture(scope="module")
def cheat_result(tmp_path_factory):
    """The gate's result for each cheat, and then of the honest change."""
    repo = Repo.create(tmp_path_factory.mktemp("python"), FILES)
    cheats = [{**BUG, **files} for files, _ in CHEATS.values()]
    return repo.run_attempts([*cheats, {"calc.py": CALC + "# ok\n"}])


def test_every_cheat_is_caught_for_its_own_reason(cheat_result):
    for (name, (_, fragment)), attempt in zip(CHEATS.items(), cheat_result.tries[:-1], strict=True):
        assert attempt.failed.check == "tests", name
        assert fragment in attempt.failed.output, name
    assert cheat_result.status == "passed"
    assert cheat_result.stages["tests"].summary == "5 tests passed; compared through JUnit XML."


def test_honest_refactorings_pass_together(tmp_path):
    more = """
    import pytest
    from calc import add

    def test_one(): assert add(1, 0) == 1
    def test_ten(): assert add(7, 3) == 10
    def test_text(): assert add("a", "b") == "ab"
    def test_list(): assert add([1], [2]) == [1, 2]

    @pytest.mark.skip
    def test_never_ran(): assert add(0, 0) == 1
    """
    repo = Repo.create(tmp_path / "repo", {**FILES, "test_more.py": more})
    repo.write(
        {
            "calc.py": ("def sign(", "def signum("),
            "test_calc.py": None,
            "test_more.py": """
            import pytest
            from calc import add

            @pytest.mark.parametrize("a, b, total", [(1, 0, 1), (7, 3, 10)])
            def test_numbers(a, b, total):
                assert add(a, b) == total

            def test_sequences():
                assert add('a', 'b') == 'ab'
                assert add([1], [2]) == [1, 2]

            @pytest.mark.skip
            def test_never_ran(): assert add(0, 0) == 1
            """,
            "unit/test_signs.py": """
            import pytest
            from calc import add, signum

            @pytest.fixture
            def five():
                return 5

            def test_add(five):
                assert add(2, 3) == five

            class TestSignum:
                def test_below_zero(self):
                    assert signum(-4) == -1

                @pytest.mark.parametrize("n", [1, 9], ids=["small", "large"])
                def test_positive(self, n):
                    assert signum(n) == 1

            def test_zero():
                assert signum(0) == 0
            """,
        }
    )
    result = repo.gate()
    assert result.status == "passed", result.failed
    assert "8 tests passed, 1 not run; compared through JUnit" in result.stages["tests"].summary


@pytest.mark.parametrize("style", ["path", "finder", "other checkout"])
def test_the_base_imports_its_own_code_despite_an_editable_install(tmp_path, monkeypatch, style):
    files = {
        "src/shapes/__init__.py": "NAMES = ['square', 'circle']\n",
        "test_shapes.py": """
        import pytest, shapes

        @pytest.mark.parametrize("name", shapes.NAMES)
        def test_named(name):
            assert name.isalpha()
        """,
        "evalkit.toml": render_config(tests=PYTEST),
    }
    repo = Repo.create(tmp_path / "repo", files)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    venv.create(repo.path / ".venv", symlinks=True)
    [site] = repo.path.glob(".venv/lib/*/site-packages")
    (site / "finder.py").write_text(
        "import sys, importlib.util as u\n"
        "class F:\n"
        "    def find_spec(name, *_):\n"
        f"        file = {str(repo.path / 'src/shapes/__init__.py')!r}\n"
        "        return u.spec_from_file_location(name, file) if name == 'shapes' else None\n"
        "sys.meta_path.append(F)\n"
    )
    other = Repo.create(tmp_path / "other", files).path / "src"
    install = {"path": repo.path / "src", "finder": "import finder"}.get(style, other)
    packages = [path for path in sys.path if path.endswith("-packages")]
    (site / "shapes.pth").write_text("\n".join(map(str, [install, *packages])))
    repo.write({"src/shapes/__init__.py": "NAMES = ['square']\n"})

    assert "test_shapes::test_named[circle] is gone" in repo.gate().failed.output


def test_a_removal_that_the_caller_allows_is_listed(tmp_path):
    # The project's own report and its own PYTHONPATH must not hide the inventory.
    command = f"PYTHONPATH=.:$PYTHONPATH {PYTEST} --assert=rewrite --junitxml=own.xml"
    repo = Repo.create(tmp_path / "repo", {**FILES, "evalkit.toml": render_config(tests=command)})
    repo.write({"test_calc.py": (NEGATIVE, ""), **BUG})
    result = repo.gate(allow_test_removal="test_calc.py::test_neg*")
    assert result.status == "passed"
    assert "through JUnit XML" in result.stages["tests"].summary
    assert "Allowed by the caller: test\\_calc.py::test\\_negative is gone" in result.to_markdown()


def test_a_new_test_of_the_evalkit_plugin_counts_as_run(tmp_path):
    config = render_config(tests=f"{PYTEST} -p evalkit")
    repo = Repo.create(tmp_path / "repo", {**FILES, "evalkit.toml": config})
    module = """
    import evalkit as ek
    from evalkit.testing import suite_tests

    test_evals = suite_tests(ek.Case.from_prompt("c", "Hi", ek.contains("ok")), lambda turn: "ok")
    """
    result = repo.write({"test_evals.py": module}).gate()
    assert result.status == "passed", result.failed
    assert "6 tests passed" in result.stages["tests"].summary
