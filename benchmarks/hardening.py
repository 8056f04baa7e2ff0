"""The CPU time that `harden` adds to a run of the same suite, with situations."""

import re
import tempfile
import time
from pathlib import Path

from measuring import print_header, print_row

import evalkit as ek
from evalkit.harden import harden


def answer(turn):
    order_ids = re.findall(r"^Please cancel order (A-\d+)\.$", turn.text)
    calls = [ek.ToolCall("cancel", {"order_id": order_id}) for order_id in order_ids]
    return ek.Reply("Done." if calls else "Which order?", tool_calls=calls)


def main():
    print_header("Cases", "Forged", "Run, CPU s", "Harden, CPU s")
    for case_count in (100, 1_000, 10_000):
        cases = [
            ek.Case.from_prompt(
                f"cancel-{index}", f"Please cancel order A-{index}.", ek.calls_tool("cancel")
            )
            for index in range(case_count)
        ]
        suite = ek.Suite("orders", cases)
        with tempfile.TemporaryDirectory() as directory:
            start = time.process_time()
            ek.run(suite, answer, store=directory)
            middle = time.process_time()
            path = Path(directory, "forged.json")
            result = harden(suite, answer, write_tools="cancel", forged=path, store=directory)
            end = time.process_time()
        forged_count = sum(len(round.forged) for round in result.rounds)
        print_row(f"{case_count:,}", forged_count, f"{middle - start:.1f}", f"{end - middle:.1f}")


if __name__ == "__main__":
    main()
