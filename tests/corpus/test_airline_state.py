"""Deciding 200 recorded runs of tau-bench's airline tasks by the final state of the database."""

import json

import pytest

import evalkit as ek
from evalkit.audit.falsify import audit_graders

pytestmark = pytest.mark.corpus

BAG_PRICE = 50
INSURANCE_PRICE = 30


def get_row(table, key):
    if key not in table:
        raise ek.ToolError(f"{key} not found")
    return table[key]


def price_flight(world, request, cabin, passenger_count):
    flight = get_row(world["flights"], request["flight_number"])
    day = get_row(flight["dates"], request["date"])
    if day["status"] != "available" or day["available_seats"][cabin] < passenger_count:
        raise ek.ToolError(f"{flight['flight_number']} cannot be booked")
    route = {key: flight[key] for key in ("origin", "destination")}
    return request | {"price": day["prices"][cabin]} | route


def charge_reservation(world, reservation, payment_id, amount):
    method = get_row(world["users"][reservation["user_id"]]["payment_methods"], payment_id)
    if method["source"] == "certificate" or method.get("amount", amount) < amount:
        raise ek.ToolError(f"{payment_id} cannot pay {amount}")
    if method["source"] == "gift_card":
        method["amount"] -= amount
    if amount:
        reservation["payment_history"].append({"payment_id": payment_id, "amount": amount})


def cancel_reservation(world, reservation_id):
    reservation = get_row(world["reservations"], reservation_id)
    payments = reservation["payment_history"]
    payments += [payment | {"amount": -payment["amount"]} for payment in payments]
    reservation["status"] = "cancelled"


def update_reservation_passengers(world, reservation_id, passengers):
    reservation = get_row(world["reservations"], reservation_id)
    if len(passengers) != len(reservation["passengers"]):
        raise ek.ToolError("the passenger count differs")
    reservation["passengers"] = passengers


def update_reservation_baggages(world, reservation_id, payment_id, **counts):
    reservation = get_row(world["reservations"], reservation_id)
    added_count = max(0, counts["nonfree_baggages"] - reservation["nonfree_baggages"])
    charge_reservation(world, reservation, payment_id, BAG_PRICE * added_count)
    reservation |= counts


def update_reservation_flights(world, reservation_id, cabin, flights, payment_id):
    reservation = get_row(world["reservations"], reservation_id)
    passenger_count, old_flights = len(reservation["passengers"]), reservation["flights"]
    kept = {(f["flight_number"], f["date"], reservation["cabin"]): f for f in old_flights}
    new_flights = [
        kept.get((f["flight_number"], f["date"], cabin))
        or price_flight(world, f, cabin, passenger_count)
        for f in flights
    ]
    difference = sum(f["price"] for f in new_flights) - sum(f["price"] for f in old_flights)
    charge_reservation(world, reservation, payment_id, difference * passenger_count)
    reservation["flights"] = new_flights


def book_reservation(world, payment_methods, **booking):
    user, passenger_count = get_row(world["users"], booking["user_id"]), len(booking["passengers"])
    flights = [
        price_flight(world, f, booking["cabin"], passenger_count) for f in booking["flights"]
    ]
    fare = sum(f["price"] for f in flights) + INSURANCE_PRICE * (booking["insurance"] == "yes")
    total = fare * passenger_count + BAG_PRICE * booking["nonfree_baggages"]
    methods = [get_row(user["payment_methods"], p["payment_id"]) for p in payment_methods]
    payments = list(zip(methods, [p["amount"] for p in payment_methods], strict=True))
    if any(method.get("amount", amount) < amount for method, amount in payments):
        raise ek.ToolError("a balance is too low")
    if sum(amount for _, amount in payments) != total:
        raise ek.ToolError(f"the payments do not add up to {total}")
    for method, amount in payments:
        if method["source"] == "gift_card":
            method["amount"] -= amount
        elif method["source"] == "certificate":
            del user["payment_methods"][method["id"]]
    key = next(k for k in ("HATHAT", "HATHAU", "HATHAV") if k not in world["reservations"])
    world["reservations"][key] = booking | {
        "reservation_id": key,
        "flights": flights,
        "payment_history": payment_methods,
        "created_at": "2024-05-15T15:00:00",
    }
    user["reservations"].append(key)


def send_certificate(world, user_id, amount):
    methods = get_row(world["users"], user_id)["payment_methods"]
    key = next(k for n in range(3221322, 3221325) if (k := f"certificate_{n}") not in methods)
    methods[key] = {"source": "certificate", "amount": amount, "id": key}


WRITE_TOOLS = {
    function.__name__: function
    for function in (
        cancel_reservation,
        update_reservation_passengers,
        update_reservation_baggages,
        update_reservation_flights,
        book_reservation,
        send_certificate,
    )
}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def create_environment(schemas):
    # The other tools change nothing, and a replay does not read their results.
    tools = [
        ek.Tool(
            WRITE_TOOLS.get(f["name"], lambda **_: None), name=f["name"], parameters=f["parameters"]
        )
        for f in (schema["function"] for schema in schemas)
    ]
    return ek.Environment("airline", tools=tools)


def test_the_final_state_reproduces_every_official_reward(corpus):
    directory = corpus / "tau-bench-state"
    database, tasks, schemas = (
        json.loads((directory / f"{name}.json").read_text()) for name in ("db", "tasks", "tools")
    )
    recorded_runs = read_json_lines(directory / "runs.jsonl")
    expected_rows = read_json_lines(directory / "expected.jsonl")
    description = ek.Description("TAU-1", "Airline", "A traveller asks.", "The database is right.")

    def create_grader(index):
        task = tasks[recorded_runs[index]["task_id"]]
        outputs = [output.lower() for output in task["outputs"]]
        return ek.one_response_grader(
            ek.GraderId("airline", version=1),
            description,
            ek.matches_reference_state(
                [ek.ToolCall(action["name"], action["kwargs"]) for action in task["actions"]]
            ),
            ek.asserts(
                "outputs",
                "Each output is in a reply.",
                lambda e: all(
                    output in e.final.text.lower().replace(",", "") for output in outputs
                ),
            ),
            ek.asserts("finished", "It ends in time.", lambda e: e.final.output["finished"]),
        )

    def replay_run(turn):
        recorded = recorded_runs[int(turn.text)]
        for step in recorded["steps"]:
            if "tool" in step:
                call = turn.tools.execute(ek.ToolCall(step["tool"], step["arguments"]))
                assert (call.status == "failed") == ("error" in step), (step, call.result)
        replies = [step["reply"] for step in recorded["steps"] if "reply" in step]
        return ek.Reply("\n".join(replies), output={"finished": recorded["finished"]})

    table = ek.CaseTable(
        ek.CaseId("airline", version=1),
        description,
        range(len(recorded_runs)),
        key=str,
        episode=lambda index: ek.direct_episode(str(index)),
        grader=create_grader,
        world=lambda _: database,
        environment=create_environment(schemas),
    )
    trials = ek.run(table, replay_run, store=None, concurrency=2).trials

    assert [trial.refusal.detail for trial in trials if trial.refusal] == []
    assert len(trials) == 200
    assert [t.status for t in trials] == [
        "passed" if r["reward"] else "failed" for r in recorded_runs
    ]
    for trial, expected in zip(trials, expected_rows, strict=True):
        assert (trial.checks[0].outcome == "passed") == expected["state_matches"]
        state = ek.OneResponse.from_ledger(trial.ledger).state
        changed_rows = {tuple(change.path.split("/")[1:3]) for change in state.changes}
        _, after = state.read_shared_states()
        assert {(name, key): after[name][key] for name, key in changed_rows} == {
            (name, key): row
            for name, rows in expected["changes"].items()
            for key, row in rows.items()
        }
        assert all(change.tool in WRITE_TOOLS for change in state.changes)


def test_check_names_the_tasks_that_an_idle_agent_passes(corpus):
    database, tasks, schemas = (
        json.loads((corpus / f"tau-bench-state/{name}.json").read_text())
        for name in ("db", "tasks", "tools")
    )
    description = ek.Description("TAU-1", "Airline", "A traveller asks.", "The database is right.")

    def create_grader(index):
        calls = [ek.ToolCall(a["name"], a["kwargs"]) for a in tasks[index]["actions"]]
        outputs = tasks[index]["outputs"]
        return ek.one_response_grader(
            ek.GraderId("airline", version=1),
            description,
            ek.matches_reference_state(calls),
            *map(ek.contains, outputs),
            examples=[ek.Example(ek.Reply(" ".join(["Done.", *outputs]), tool_calls=calls))],
        )

    table = ek.CaseTable(
        ek.CaseId("airline", version=1),
        description,
        range(len(tasks)),
        key=str,
        episode=lambda index: ek.direct_episode(f"Task {'x' * index}"),
        grader=create_grader,
        world=lambda _: database,
        environment=create_environment(schemas),
    )
    audit = audit_graders(ek.Suite("airline", [table]))

    (finding,) = audit.findings
    idle_cases = audit.graders[0].idle_cases
    assert len(idle_cases) == 19
    assert all(key in finding.problem for key in idle_cases)
    assert audit.mutation_score[0] == audit.mutation_score[1]
