"""`load_hub_rows` against a loopback server written from the dataset viewer's documentation."""

import asyncio
import json
import os
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qsl, urlsplit

import pytest
from pydantic import BaseModel

import evalkit as ek
from evalkit.datasets import hub
from evalkit.http import retries as retrying
from helpers.servers import RESET, ClosedPort, Response, Server

TOKEN = "hf_made_up_for_this_test"
LABEL = {"_type": "ClassLabel", "names": ["refund", "cancel"]}
FEATURES = {
    "Text": {"_type": "Value", "dtype": "string"},
    "label": LABEL,
    "topics": {"_type": "List", "feature": LABEL},
}


class Ticket(BaseModel):
    text: str
    label: int


def create_error_response(status, message, code, **headers):
    return Response({"error": message}, status, {"X-Error-Code": code, **headers})


def create_viewer_handler(
    total=250, *, splits=("default/train",), truncated_cells=(), pending=(), cells=None, **fields
):
    def handle_request(request):
        path, query = urlsplit(request.path).path, list_page_queries(request)
        if path == "/splits":
            pairs = [dict(zip(("config", "split"), s.split("/"), strict=True)) for s in splits]
            return {"splits": pairs, "pending": list(pending), "failed": []}
        if f"{query['config']}/{query['split']}" not in splits:
            return create_error_response(404, "Not found.", "ResponseNotFound")
        offset, length = int(query["offset"]), int(query["length"])
        if length > 100:
            return create_error_response(
                422, "Parameter 'length' must not be greater than 100", "Invalid"
            )
        return {
            "features": [
                {"feature_idx": index, "name": name, "type": kind}
                for index, (name, kind) in enumerate(FEATURES.items())
            ],
            "rows": [
                {
                    "row_idx": n,
                    "row": {"Text": f"Ticket {n}", "label": n % 2, "topics": [1, 0]}
                    | (cells or {}),
                    "truncated_cells": list(truncated_cells),
                }
                for n in range(offset, min(offset + length, total))
            ],
            "num_rows_total": total,
            "num_rows_per_page": 100,
            "partial": False,
        } | fields

    return handle_request


def list_page_queries(request):
    return dict(parse_qsl(urlsplit(request.path).query))


def load_tickets(server, model=Ticket, **options):
    defaults = {"config": "default", "split": "train", "cache_dir": "cache", "endpoint": server.url}
    return ek.load_hub_rows("acme/tickets", model, **defaults | options)


def create_tickets(total):
    return [Ticket(text=f"Ticket {n}", label=n % 2) for n in range(total)]


@pytest.fixture(autouse=True)
def isolate_hub_settings(monkeypatch):
    monkeypatch.setattr(retrying, "INITIAL_BACKOFF_SECONDS", 0.001)
    with ClosedPort() as unreachable_url:
        monkeypatch.setattr(hub, "ENDPOINT", unreachable_url)
        yield


@pytest.mark.parametrize(
    ("limit", "pages"),
    [
        (None, [(0, 100), (100, 100), (200, 50)]),
        (999, [(0, 100), (100, 100), (200, 50)]),
        (101, [(0, 100), (100, 1)]),
        (3, [(0, 3)]),
    ],
)
def test_rows_come_in_pages_of_at_most_100_over_one_connection(limit, pages):
    with Server(create_viewer_handler()) as server:
        assert load_tickets(server, limit=limit) == create_tickets(250)[:limit]
    queries = [list_page_queries(request) for request in server.requests]
    assert [(int(q["offset"]), int(q["length"])) for q in queries] == pages
    assert {q["dataset"] for q in queries} == {"acme/tickets"}
    assert len({request.client_port for request in server.requests}) == 1


@pytest.mark.parametrize("status", [500, 501])
def test_a_page_that_is_too_big_is_halved_and_never_retried(status):
    def limit_page_size(maximum):
        too_large_response = create_error_response(
            status, "Scan size limit exceeded.", "TooBigContentError"
        )
        return lambda r: (
            too_large_response
            if int(list_page_queries(r)["length"]) > maximum
            else create_viewer_handler(60)(r)
        )

    with Server(limit_page_size(30)) as server:
        assert load_tickets(server) == create_tickets(60)
    assert [int(list_page_queries(r)["length"]) for r in server.requests] == [100, 50, 25, 25, 10]
    with (
        Server(limit_page_size(0)) as server,
        pytest.raises(ek.ConfigError, match=r"row 0 .*load_rows"),
    ):
        load_tickets(server, refresh=True)
    assert [int(list_page_queries(r)["length"]) for r in server.requests] == [
        100,
        50,
        25,
        12,
        6,
        3,
        1,
    ]


def test_it_works_inside_a_running_event_loop():
    async def run_notebook_cell(server):
        return load_tickets(server, limit=2)

    with Server(create_viewer_handler()) as server:
        assert asyncio.run(run_notebook_cell(server)) == create_tickets(2)


def test_a_rerun_needs_no_server():
    with Server(create_viewer_handler()) as server:
        load_tickets(server, config=None, split=None)
    assert load_tickets(server, config=None, split=None) == create_tickets(250)
    assert load_tickets(server, config=None, split=None, limit=5) == create_tickets(5)


def test_the_cache_is_bypassed_by_a_larger_limit_a_refresh_or_another_split():
    with Server(create_viewer_handler(splits=["default/train", "default/test"])) as server:
        load_tickets(server, limit=2)
        assert load_tickets(server, limit=4) == create_tickets(4)
        server.script = [
            create_viewer_handler(cells={"Text": "New"}, splits=["default/train", "default/test"])
        ]
        assert load_tickets(server, limit=1)[0].text == "Ticket 0"
        assert load_tickets(server, limit=1, split="test")[0].text == "New"
        assert load_tickets(server, limit=1, refresh=True)[0].text == "New"


def test_a_failed_refresh_keeps_the_cache():
    with Server(create_viewer_handler(3), Response("Internal Server Error", 500)) as server:
        load_tickets(server)
        with pytest.raises(ek.ServiceError, match="answered 500"):
            load_tickets(server, refresh=True)
        assert load_tickets(server) == create_tickets(3)


def test_a_corrupt_cache_is_replaced_and_a_newer_one_refused():
    with Server(create_viewer_handler(3)) as server:
        load_tickets(server)
        [file] = Path("cache").iterdir()
        file.write_text(file.read_text()[:50])
        assert load_tickets(server) == create_tickets(3)
        file.write_text(json.dumps({"format": 2}))
        with pytest.raises(ek.ConfigError, match="newer evalkit"):
            load_tickets(server)


def test_rows_are_returned_when_they_cannot_be_cached():
    Path("cache").write_text("a file is in the way")
    with (
        Server(create_viewer_handler(3)) as server,
        pytest.warns(UserWarning, match="could not be cached"),
    ):
        assert load_tickets(server) == create_tickets(3)


def test_the_cache_is_in_the_users_cache_directory_by_default(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "evalkit.datasets.hub_pages.user_cache_path", lambda name, **_: tmp_path / name
    )
    with Server(create_viewer_handler(3)) as server:
        load_tickets(server, cache_dir=None)
    assert len(list(tmp_path.glob("evalkit/hub/acme-tickets-*.json"))) == 1


def test_offline_mode_uses_the_cache_or_says_what_is_missing(monkeypatch):
    with Server(create_viewer_handler()) as server:
        load_tickets(server, limit=2)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert load_tickets(server, limit=2) == create_tickets(2)
        with pytest.raises(ek.ConfigError, match="only its first 2 rows are cached"):
            load_tickets(server)
    assert len(server.requests) == 1


def test_the_token_is_sent_and_never_stored():
    with Server(create_viewer_handler(3)) as server:
        load_tickets(server, token=f"{TOKEN}\n")
    assert server.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    [file] = Path("cache").iterdir()
    assert TOKEN not in file.name + file.read_text()
    assert os.name != "posix" or file.stat().st_mode & 0o077 == 0


def test_the_token_from_the_environment_goes_only_to_the_default_endpoint(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Server(create_viewer_handler(3)) as server:
        load_tickets(server)
        monkeypatch.setattr(hub, "ENDPOINT", server.url)
        load_tickets(server, endpoint=None, refresh=True)
    assert [r.headers["Authorization"] for r in server.requests] == [None, f"Bearer {TOKEN}"]


@pytest.mark.parametrize(
    ("status", "hint"),
    [(401, "set HF_TOKEN"), (404, "Check the names"), (422, "Check the names"), (501, "load_rows")],
)
def test_a_refusal_is_explained_with_no_retry_and_no_token(status, hint):
    with (
        Server(create_error_response(status, f"No luck for {TOKEN}.", "Refused")) as server,
        pytest.raises(ek.ConfigError, match=hint) as raised,
    ):
        load_tickets(server, token=TOKEN)
    assert "No luck for [redacted]" in str(raised.value)
    assert raised.value.__context__ is None
    assert len(server.requests) == 1


def test_a_busy_service_is_retried():
    not_ready = create_error_response(500, "The response is not ready yet.", "ResponseNotReady")
    rate_limit_response = Response("Slow down", 429, {"Retry-After": "0"})
    with Server(
        not_ready,
        create_viewer_handler(150),
        rate_limit_response,
        RESET,
        create_viewer_handler(150),
    ) as server:
        assert load_tickets(server) == create_tickets(150)


def test_no_server_is_a_service_error():
    with ClosedPort() as url, pytest.raises(ek.ServiceError, match="cannot be reached"):
        ek.load_hub_rows("acme/tickets", Ticket, endpoint=url, cache_dir="cache")


@pytest.mark.parametrize(
    ("second_page", "expected"),
    [
        (create_viewer_handler(251), "changed while it was read"),
        (create_viewer_handler(rows=[]), "did not send the rows from 100 on"),
        (
            create_viewer_handler(rows=[{"row_idx": 0, "row": {}}]),
            "did not send the rows from 100 on",
        ),
        ({"message": "hello"}, "something other than rows"),
        (Response("<html>"), "not JSON"),
    ],
)
def test_a_page_that_is_not_consecutive_is_an_error_and_nothing_is_cached(second_page, expected):
    with (
        Server(create_viewer_handler(), second_page) as server,
        pytest.raises(ek.ServiceError, match=expected),
    ):
        load_tickets(server)
    assert not Path("cache").exists()


def test_a_partial_split_is_never_returned_as_complete():
    with Server(create_viewer_handler(5, partial=True)) as server:
        for _cached in (False, True):
            for limit in (None, 6):
                with pytest.raises(ek.ConfigError, match="only the first 5 rows"):
                    load_tickets(server, limit=limit)
            assert load_tickets(server, limit=5) == create_tickets(5)


def test_a_huge_split_needs_a_limit():
    with (
        Server(create_viewer_handler(100_001)) as server,
        pytest.raises(ek.ConfigError, match="limit="),
    ):
        load_tickets(server)
    assert len(server.requests) == 1


def test_a_truncated_cell_is_refused_only_if_the_model_reads_it():
    with Server(
        create_viewer_handler(1, truncated_cells=["topics"]),
        create_viewer_handler(1, truncated_cells=["Text"]),
    ) as server:
        assert load_tickets(server) == create_tickets(1)
        with pytest.raises(ek.ConfigError, match="row 0: the service cut the column 'Text'"):
            load_tickets(server, refresh=True)


def test_class_labels_become_names_for_fields_of_text():
    class Named(BaseModel):
        label: Literal["refund", "cancel"] | None
        topics: list[str]

    with Server(create_viewer_handler(2), create_viewer_handler(1, cells={"label": -1})) as server:
        assert [row.label for row in load_tickets(server, Named)] == ["refund", "cancel"]
        assert load_tickets(server, Named, refresh=True) == [
            Named(label=None, topics=["cancel", "refund"])
        ]


def test_a_model_that_does_not_fit_stops_the_download_at_one_page():
    class Other(BaseModel):
        question: str

    with (
        Server(create_viewer_handler()) as server,
        pytest.raises(ek.ConfigError, match="found are 'Text'"),
    ):
        load_tickets(server, Other)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("splits", "options", "expected_query"),
    [
        (["en/train"], {}, "en/train"),
        (["en/train", "en/test"], {"split": "test"}, "en/test"),
        (["en/test", "default/test"], {}, "default/test"),
        (["en/test", "default/test"], {"config": "en"}, "en/test"),
    ],
)
def test_a_config_or_split_may_be_left_out_where_there_is_no_choice(
    splits, options, expected_query
):
    with Server(create_viewer_handler(1, splits=splits)) as server:
        load_tickets(server, **{"config": None, "split": None} | options)
    assert "{config}/{split}".format(**list_page_queries(server.requests[-1])) == expected_query


@pytest.mark.parametrize(
    ("service", "expected"),
    [
        (create_viewer_handler(splits=["en/train", "en/test"]), "'en/train', 'en/test'"),
        (
            create_viewer_handler(splits=["en/train"], pending=[{"config": "fr"}]),
            "Other configs are not ready",
        ),
    ],
)
def test_a_choice_of_splits_is_listed(service, expected):
    with Server(service) as server, pytest.raises(ek.ConfigError, match=expected):
        load_tickets(server, config=None, split=None)


@pytest.mark.parametrize(
    "wrong", [{"limit": 0}, {"split": ""}, {"token": 7}, {"token": "a\nb"}, {"endpoint": "ftp://x"}]
)
def test_wrong_arguments_send_nothing(wrong):
    with Server(create_viewer_handler()) as server, pytest.raises(ek.ConfigError):
        load_tickets(server, **wrong)
    assert not server.requests
