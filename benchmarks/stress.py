"""Put the command line through crashes, bad disks, bad servers and oversized input.

    python benchmarks/stress.py [--quick] [--seed N] [SCENARIO ...]

Each scenario prints one line of what it measured. The exit code is 1 if any fails. It needs Linux.
"""

import argparse
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

# The scripted server is the one that the tests use.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from stresses import (
    environment_kills,
    intrusions,
    kills,
    limits,
    parsers,
    servers,
    store_kills,
    stores,
)
from stresses.project import Project

SCENARIOS = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (
        kills.kills,
        kills.commit_kills,
        store_kills.migration_kills,
        store_kills.blob_kills,
        store_kills.label_kills,
        environment_kills.environment_kills,
        stores.full_disk,
        stores.read_only,
        stores.damaged_store,
        stores.shared_store,
        intrusions.reading_agent,
        intrusions.deleting_agent,
        servers.faulty_model,
        servers.faulty_service,
        limits.reply_limits,
        limits.episode_limits,
        limits.row_limits,
        parsers.fuzzing,
    )
}


def run_scenario(name, seed, quick):
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="evalkit-stress-") as directory:
        try:
            summary = SCENARIOS[name](
                Project(Path(directory)), random.Random(f"{seed} {name}"), quick
            )
        except Exception:
            print(f"FAIL {name} (seed {seed}):\n{traceback.format_exc()}", flush=True)
            return False
    print(f"ok   {name} ({time.monotonic() - started:.0f} s): {summary}", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--quick", action="store_true", help="fewer rounds, for CI")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"there is no scenario {min(unknown)}. Choose from {', '.join(SCENARIOS)}.")
    if not __debug__:
        parser.error("the scenarios assert, so they cannot run under -O.")
    results = [
        run_scenario(name, options.seed, options.quick) for name in options.scenarios or SCENARIOS
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
