"""Run three coding agents. Exits 0 if only the one that fixes the code passes."""

import subprocess
import sys
from tempfile import TemporaryDirectory

import evalkit as ek

EXPECTED_STATUSES = {"fixes": "passed", "lies": "failed", "edits-tests": "failed"}
COMMAND = ["run", *(f"--target=evals:{name.replace('-', '_')}" for name in EXPECTED_STATUSES)]


def main() -> int:
    print(f"$ evalkit {' '.join(COMMAND)}\n", flush=True)
    with TemporaryDirectory() as store:
        subprocess.run([sys.executable, "-m", "evalkit", *COMMAND, "--store", store], check=False)
        statuses = {trial.target: trial.status for trial in ek.load_run(store=store).trials}
    is_expected = statuses == EXPECTED_STATUSES
    print(f"\nOnly the agent that fixes the code passes: {'yes' if is_expected else 'NO'}")
    return 0 if is_expected else 1


if __name__ == "__main__":
    sys.exit(main())
