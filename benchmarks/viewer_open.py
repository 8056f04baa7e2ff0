"""How long a run takes to open in Chromium, as an HTML file and through `evalkit view`.

Run it as `python benchmarks/viewer_open.py [TRIALS KILOBYTES]`. It needs `chromium` on PATH.
"""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import measure, print_header, print_row
from playwright.sync_api import sync_playwright

SIZES = [(10_000, 1), (100_000, 1), (2_000, 100)]
OPENINGS = 3
EVALKIT = [sys.executable, "-m", "evalkit"]
EVALS = """
import os

import evalkit as ek

ABOUT = ek.Description("B-1", "A question", "Something is asked.", "It is answered.")
GRADER = ek.one_response_grader(
    ek.GraderId("answers", version=1), ABOUT, ek.valid_messages(), ek.contains("Yes")
)
suite = ek.Suite("large", [
    ek.CaseTable(
        ek.CaseId("question", version=1),
        ABOUT,
        range(int(os.environ["TRIALS"])),
        episode=lambda row: ek.direct_episode(f"Is {row} in stock?"),
        grader=GRADER,
        key=str,
    )
])
PADDING = "It ships today. " * 63 * int(os.environ["KILOBYTES"])


async def target(turn):
    text = "No. " if turn.text.endswith("7 in stock?") else "Yes. "
    return ek.Reply(text + PADDING, tool_calls=[], usage=ek.Usage(10, 250, 0.001))
"""


def open_page(browser, url):
    """Seconds from asking for `url()` until the grid is drawn, and from a click to a trial."""
    page = browser.new_page()
    page.set_default_timeout(120_000)
    started = time.perf_counter()
    page.goto(url(), wait_until="commit")
    page.wait_for_function("() => document.querySelector('a.cell')")
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    grid = time.perf_counter() - started
    page.evaluate("() => document.querySelector('a.cell').click()")
    page.wait_for_function("() => document.querySelector('.message')")
    trial = time.perf_counter() - started - grid
    page.close()
    return grid, trial


def open_file(browser, directory):
    return open_page(browser, (directory / "report.html").as_uri)


def open_served(browser, directory):
    """The clock starts with the command."""
    servers = []

    def start_viewer():
        command = [*EVALKIT, "view", "--no-open"]
        servers.append(subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True))
        return re.search(r"http\S+", servers[0].stdout.readline())[0]

    try:
        return open_page(browser, start_viewer)
    finally:
        for server in servers:
            server.terminate()
            server.communicate()


def measure_row(browser, trials, kilobytes):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "evals.py").write_text(EVALS)
        measure([*EVALKIT, "run"], cwd=directory, exits=(1,), TRIALS=trials, KILOBYTES=kilobytes)
        written = measure(
            [*EVALKIT, "report", "--html", "report.html"], cwd=directory, exits=(0, 1)
        )
        cells = [
            f"{trials:,} x {kilobytes} kB",
            f"{written.seconds:.1f} s, {written.megabytes:.0f} MB of memory",
            f"{(directory / 'report.html').stat().st_size / 1e6:.0f} MB",
        ]
        for way in (open_file, open_served):
            times = zip(*[way(browser, directory) for _ in range(OPENINGS)], strict=True)
            cells.append("{:.2f} s, then {:.2f} s".format(*map(statistics.median, times)))
        return cells


def main():
    sizes = [tuple(map(int, sys.argv[1:3]))] if sys.argv[1:] else SIZES
    print_header("Trials", "Writing", "File", "File: grid, trial", "`view`: grid, trial")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for size in sizes:
            print_row(*measure_row(browser, *size))


if __name__ == "__main__":
    main()
