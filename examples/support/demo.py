"""Run the suite on both agents. Exits 0 if the careful one passes and the naive one is caught.

The run is stored in the working directory, where `evalkit view` finds it.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import evalkit as ek

FLAWS = {
    "support.no-leak": "leaking across conversations",
    "support.refund-parks": "writing without approval",
    "support.cancels": "claiming a cancellation that never happened",
}
COMMAND = ["run", "--target", "evals.targets:careful", "--target", "evals.targets:naive"]


def main() -> int:
    print(f"$ evalkit {' '.join(COMMAND)}\n", flush=True)
    store = Path(".evalkit").absolute()
    command = [sys.executable, "-m", "evalkit", *COMMAND, "--store", str(store)]
    if subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode != 1:
        return 1  # No trial failed, so the latest stored run may be an earlier one.
    trials = ek.load_run(store=store).trials
    careful = {trial.status for trial in trials if trial.target == "careful"}
    caught = {t.case_id.name for t in trials if t.target == "naive" and t.status == "failed"}
    findings = {"The careful agent passes every case": careful == {ek.Status.PASSED}}
    findings |= {
        f"The naive agent is caught {flaw}": case in caught for case, flaw in FLAWS.items()
    }
    print()
    for finding, holds in findings.items():
        print(f"{finding}: {'yes' if holds else 'NO'}")
    program = os.path.relpath(Path(sys.executable).with_name("evalkit"))
    print(f"\nTo see this run in a browser: {shlex.quote(program)} view")
    return 0 if all(findings.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
