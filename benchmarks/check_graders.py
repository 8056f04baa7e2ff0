"""`evalkit check` on 1,000 graders, as a whole process.

Exits 1 if it takes over 3 times the CPU time of a plain run of as many trials as it grades.

Run it as `python benchmarks/check_graders.py [GRADERS]`.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import measure, print_header, print_row

RUNS = 3
MAX_RATIO = 3.0
EXAMPLES_AND_IMPOSTORS = 6
CASES_A_MODULE = 20
# Each grader is written out, with a predicate of its own, so that there is source to fingerprint.
CASE = """
ABOUT_{n} = ek.Description("B-{n}", "Order {n}", "A customer asks.", "The agent looks it up.")
case_{n} = ek.Case(
    ek.CaseId("bench.order-{n}", version=1),
    ABOUT_{n},
    ek.direct_episode("Where is order {n}?"),
    ek.one_response_grader(
        ek.GraderId("bench.order-{n}", version=1),
        ABOUT_{n},
        ek.contains("shipped"),
        ek.at_most_words(60),
        ek.omits("code {n}"),
        ek.calls_tool("look_up", arguments={{"order": {n}}}),
        ek.asserts("names it", "It names the order.", lambda e: mentions(e.final.text, {n})),
        examples=[
            ek.Example(said("Order {n} has shipped.", {n})),
            ek.Example(said("It has shipped.", {n}), fails="names it"),
        ],
    ),
)
"""
SHARED = """\
import evalkit as ek

def mentions(text, order):
    return str(order) in text.split()

def said(text, order):
    return ek.Reply(text, tool_calls=[ek.ToolCall("look_up", {"order": order})])

async def agent(turn):
    order = int(turn.text.split()[-1].rstrip("?"))
    return said(f"Order {order} has shipped.", order)
"""
COUNT_MUTANTS = (
    "import evalkit as ek; print(sum(s.mutant_count for s in ek.check(only='falsify').strengths))"
)


def write_package(package: Path, graders: int) -> None:
    package.mkdir()
    (package / "shared.py").write_text(SHARED)
    imports, members = ["import evalkit as ek"], []
    for first in range(0, graders, CASES_A_MODULE):
        numbers = range(first, min(first + CASES_A_MODULE, graders))
        head = "import evalkit as ek\nfrom evals.shared import mentions, said\n"
        (package / f"m{first}.py").write_text(head + "".join(CASE.format(n=n) for n in numbers))
        imports.append(f"from evals import m{first}")
        members += [f"m{first}.case_{n}" for n in numbers]
    suite = f"suite = ek.Suite('bench', [{', '.join(members)}])"
    (package / "__init__.py").write_text("\n".join([*imports, suite]))


def main() -> None:
    graders = int(sys.argv[1]) if sys.argv[1:] else 1_000
    with tempfile.TemporaryDirectory() as directory:

        def measure_python(*arguments):
            return measure([sys.executable, *arguments], cwd=directory)

        write_package(Path(directory, "evals"), graders)
        measure_python("-m", "evalkit", "lock")
        mutant_count = int(measure_python("-c", COUNT_MUTANTS).output)
        repeats = mutant_count // graders + EXAMPLES_AND_IMPOSTORS
        run = ["run", "--target", "evals.shared:agent", "--repeats", repeats]
        rounds = [
            [measure_python("-m", "evalkit", *arguments) for arguments in (["check"], run)]
            for _ in range(RUNS)
        ]
    check_cpu, run_cpu = (median(m.cpu_seconds for m in each) for each in zip(*rounds, strict=True))
    print_header(f"Median of {RUNS}", "CPU time")
    print_row(f"check on {graders:,} graders", f"{check_cpu:.2f} s")
    print_row(f"A run of {repeats * graders:,} trials", f"{run_cpu:.2f} s")
    print_row(f"Ratio (at most {MAX_RATIO:g}x)", f"{check_cpu / run_cpu:.2f}x")
    if check_cpu > MAX_RATIO * run_cpu:
        sys.exit(f"That is over the limit of {MAX_RATIO:g} times the run.")


if __name__ == "__main__":
    main()
