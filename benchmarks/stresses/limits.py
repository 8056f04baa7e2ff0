"""Input past each stated limit, under a cap on memory."""

import gzip
from itertools import repeat

from helpers.servers import ENDLESS, Response, Server
from stresses.project import MEMORY_CAP_MIB, limit_memory

_QUICK_CPU_SECONDS = 10
_MIB = 2**20
_SSE = {"Content-Type": "text/event-stream"}
_LOADER = """\
import os, pydantic, evalkit as ek
class Row(pydantic.BaseModel):
    text: str
ek.load_rows(os.environ["ROWS"], Row)
"""


def reply_limits(project, rng, quick):
    bomb = Response(gzip.compress(bytes(_MIB)) * 1024, headers={"Content-Encoding": "gzip"})
    lists = Response(chunks=[b'{"text": [', *repeat(b"[[]]," * 200_000, 16), b"0]}"])
    piece = b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % (b"x" * _MIB)
    long_stream = Response(chunks=[*repeat(piece, 63), b"data: [DONE]\n\n"], headers=_SSE)
    many = 32 if quick else 64
    attempts = [
        ("model", ENDLESS, many, {}, "limit of 16 MiB"),
        ("model", Response("[" * 1_000_000), 8, {}, "more than 100 levels"),
        ("service", bomb, many, {}, "limit of 16 MiB"),
        ("service", ENDLESS, many, {}, "limit of 16 MiB"),
        ("model", ENDLESS, 16, {"STREAM": 1}, "limit of 64 MiB"),
        ("service", Response("[" * 101 + "]" * 101), 8, {}, "more than 100 levels"),
        ("service", lists, 8, {}, "limit of 1,000,000"),
        ("model", Response(b"\n" * 10**7, headers=_SSE), 8, {}, "1,000,000 lines"),
        ("model", long_stream, 8, {"STREAM": 1}, "the limit is 10,000,000"),
    ]
    results = []
    for target, answer, cases, variables, limit in attempts[: 3 if quick else None]:
        with Server(answer) as server:
            flags = "--target", f"evals:{target}", "--concurrency", cases
            results.append(
                _assert_refused(project, limit, *flags, URL=server.url, CASES=cases, **variables)
            )
            assert len(server.requests) == cases, "a reply past a limit was asked for again"
    return f"{_format_results(results, 'kinds of reply')}, with up to {many} in flight"


def episode_limits(project, rng, quick):
    attempts = [
        ("endless", "terse", "limit of 1,000 turns"),
        ("lengthy", "wordy", "limit of 100,000,000"),
        ("suite", "too_long", "the limit is 10,000,000"),
        ("suite", "too_deep", "more than 100 levels"),
        ("suite", "huge_result", "limit of 100,000,000"),
    ]
    results = [
        _assert_refused(
            project, limit, "--suite", f"evals:{suite}", "--target", f"evals:{agent}", CASES=1
        )
        for suite, agent, limit in attempts[: 2 if quick else None]
    ]
    return _format_results(results, "kinds of episode")


def row_limits(project, rng, quick):
    too_long = "limit of 10,000,000 characters"
    attempts = [
        ("a.csv", b"text\nfine\n", b"x", 400, too_long),
        ("a.json", b'[{"text": ', b"[", 1, "more than 100 levels"),
        ("a.json", b'[{"text": "fine"}, {"text": "', b"x", 400, too_long),
        ("a.jsonl", b'{"text": [', b"[],\n", 400, too_long),
        ("a.jsonl", b'{"text": [', b"{},", 30, too_long),
        ("a.csv", b'text\n"', b"a line\n", 100, too_long),
        ("a.csv", b'text\n"', b"a line\n", 400, "Split it"),
        ("a.csv", b"text\n", b"fine\n", 513, "limit of 512 MiB"),
    ]
    (project.directory / "loader.py").write_text(_LOADER)
    results = []
    for name, start, filler, size, limit in attempts[: 2 if quick else None]:
        with (project.directory / name).open("wb") as file:
            file.writelines([start, *repeat(filler * (_MIB // len(filler) + 1), size)])
        flags = "--suite", "loader:suite", "--target", "evals:agent"
        results.append(_assert_refused(project, limit, *flags, exits=(2,), ROWS=name))
    return _format_results(results, "kinds of file")


def _assert_refused(project, limit, *flags, exits=(3,), **variables):
    result = project.evalkit(
        "run", *flags, exits=exits, under=limit_memory(), **variables
    ).assert_prints(limit)
    assert result.cpu_seconds < _QUICK_CPU_SECONDS, f"{limit}: {result.cpu_seconds:.0f} s of CPU"
    return result


def _format_results(results, what):
    return (
        f"{len(results)} {what} refused under a cap of {MEMORY_CAP_MIB} MiB, in at most "
        f"{max(end.cpu_seconds for end in results):.1f} s of CPU and "
        f"{max(end.megabytes for end in results):.0f} MiB"
    )
