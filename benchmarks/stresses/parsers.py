"""Seeded fuzzing of the parsers that we wrote. Run as a module, it is the process that parses.

A parser is given sound input with a few parts changed. It must read it or raise its own error,
quickly, and it must do each at least once, or the input showed nothing.
"""

import copy
import importlib
import json
import os
import random
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from stresses.project import MEMORY_CAP_MIB, limit_memory, wait_for_process

# For each parser in a module of `samples`. Those that render a run are slower.
_ROUND_COUNTS = {
    **dict.fromkeys(["traces", "results"], 1000),
    **dict.fromkeys(["parquet_rows", "rows", "protocols", "sources"], 2000),
}
_MIN_REPRESENTATIVE_ROUNDS = 1000  # Few mutations of a format with a checksum are accepted.
_SLOWEST_CPU_SECONDS = 5
_TIMEOUT_SECONDS = 1800
_EDGE_VALUES = [
    *(None, True, 0, -1, 0.5, 1e400, float("nan"), 2**63, 10**400),
    *("", " ", "error", "passed", "\ud800", "\0", "[" * 200, "9" * 5000),
    *([], [None], [[]], {}, {"a": {}}, json.loads("[" * 150 + "]" * 150)),
]
_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\"',;|\t\n\r[]{}()<>:=@\\-+./e9 \0\xff\xc3"),
    *(b"", b"null", b"\xef\xbb\xbf", b"\\ud800", b"\\u0000", b"```", b"<think>", b"</think>"),
    *(b"data: ", b"event: error\n", b"\n\n", b"sep=,\n", b"&x;", b"<!--", b"\n@@ ", b'"""'),
    *(b"&a ", b"*a", b"!!", b"- ", b"? ", b"---\n", b"<<: ", b"99999999", b"XFD1048576", b"<c/>"),
    *(part * 5000 for part in (b"9", b"[", b'{"a":', b"<a>", b" ", b"\n", b"(", b"\\", b"a.")),
]


def fuzzing(project, rng, quick):
    benchmarks = Path(__file__).resolve().parents[1]
    paths = f"import sys; sys.path += {[str(benchmarks), str(benchmarks.parent / 'tests')]}"
    program = "-X", "faulthandler", "-c", f"{paths}; from stresses.parsers import main; main()"
    seed = rng.random()

    def fuzz_module(module):
        round_count = _ROUND_COUNTS[module] // (25 if quick else 1)
        process = project.start(module, seed, round_count, program=program, under=limit_memory())
        return json.loads(wait_for_process(process, (0,), _TIMEOUT_SECONDS).output.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        results = list(chain.from_iterable(pool.map(fuzz_module, _ROUND_COUNTS)))
    input_counts, refusal_counts, seconds = zip(*results, strict=True)
    return (
        f"{sum(input_counts):,} damaged inputs for {len(results)} readers under a cap of "
        f"{MEMORY_CAP_MIB} MiB; {sum(refusal_counts):,} refused, the rest read, no crash; the "
        f"slowest took {max(seconds):.2f} s of CPU"
    )


def _mutate_value(value, rng):
    """A copy with one part removed, repeated or replaced."""
    root = [copy.deepcopy(value)]
    locations = [(root, 0)]
    for parent, key in locations:
        if isinstance(node := parent[key], dict | list):
            locations += [(node, k) for k in (node if isinstance(node, dict) else range(len(node)))]
    (parent, key), (other, other_key) = rng.choice(locations), rng.choice(locations)
    if (embedded := _parse_embedded_json(parent[key])) and rng.random() < 0.7:
        parent[key] = json.dumps(_mutate_value(embedded, rng))
    elif parent is not root and rng.random() < 0.25:
        del parent[key]
    else:
        parent[key] = rng.choice([*_EDGE_VALUES, copy.deepcopy(other[other_key])])
    return root[0]


def _parse_embedded_json(value):
    """Span attributes and tool arguments are JSON inside a string."""
    with suppress(ValueError, RecursionError):
        return isinstance(value, str) and value.startswith(("[", "{")) and json.loads(value)
    return None


def _mutate_bytes(raw, rng):
    at, source = rng.randrange(len(raw) + 1), rng.randrange(len(raw) + 1)
    put = rng.choice(_FRAGMENTS) if rng.random() < 0.8 else raw[source : source + 80]
    return raw[:at] + put + raw[at + rng.choice([0, 0, 1, 1, 7, 60, len(raw)]) :]


def _mutate_byte(raw, rng):
    while not raw[at := rng.randrange(len(raw))]:  # Most of a small store is unused.
        pass
    byte = rng.choice([rng.randrange(256), raw[at] ^ 1 << rng.randrange(8)])
    return raw[:at] + bytes([byte]) + raw[at + 1 :]


def _mutate_sample(parser, rng):
    sample, changes = parser.sample, rng.choice([1, 1, 1, 2, 3])
    if parser.fixed:
        return _mutate_byte(sample, rng)
    if not isinstance(sample, bytes):
        while changes and rng.random() < 0.8:
            sample, changes = _mutate_value(sample, rng), changes - 1
        sample = parser.encode(sample)
    for _ in range(changes):
        sample = _mutate_bytes(sample, rng)
    return sample


def _fuzz(parser, rng, rounds):
    """Return the counts of inputs and of refusals, and the maximum CPU seconds for one input."""
    parser.read(parser.sample if isinstance(parser.sample, bytes) else parser.encode(parser.sample))
    refused, slowest = 0, 0.0
    for _ in range(rounds):
        raw, started = _mutate_sample(parser, rng), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, _SLOWEST_CPU_SECONDS)
        try:
            parser.read(raw)
        except parser.refusals:
            refused += 1
        except Exception as error:
            error.add_note(f"The input began {raw[:300]!r}")
            raise
        slowest = max(slowest, time.process_time() - started)
    if rounds >= _MIN_REPRESENTATIVE_ROUNDS:
        assert refused < rounds, "every input was refused"
        assert refused or not parser.refusals, "no input was refused"
    return rounds, refused, slowest


def _raise_timeout(*_signal):
    raise AssertionError(f"one input took more than {_SLOWEST_CPU_SECONDS} s of CPU")


def main():
    """Fuzz the parsers of one module, and print `_fuzz`'s results as JSON."""
    module, seed, round_count = sys.argv[1:]
    Path(module).mkdir()
    os.chdir(module)
    parsers = importlib.import_module(f"stresses.samples.{module}").list_parsers()
    signal.signal(signal.SIGPROF, _raise_timeout)
    results = {}
    for name, parser in parsers.items():
        try:
            results[name] = _fuzz(parser, random.Random(f"{seed} {name}"), int(round_count))
        except Exception:
            print(f"{name}: {traceback.format_exc(limit=-3)}")
    if failed := [name for name in parsers if name not in results]:
        sys.exit(f"These readers failed: {', '.join(failed)}")
    print(json.dumps(list(results.values())))
