"""Public data, loaded and run as a table."""

import csv

import pytest
from pydantic import BaseModel

import evalkit as ek

pytestmark = pytest.mark.corpus


class Ticket(BaseModel):
    instruction: str
    intent: str
    category: str
    entity_value: str | None = None
    response: str


@pytest.fixture
def bitext(corpus):
    return corpus / "bitext-support" / "bitext_MODIFIED_row_subset.csv"


def test_bitext_loads_cell_for_cell(bitext):
    tickets = ek.load_rows(bitext, Ticket)
    with bitext.open(encoding="utf-8") as file:
        expected = [
            {name: row[name] or None for name in Ticket.model_fields}
            for row in csv.DictReader(file)
        ]
    assert [ticket.model_dump() for ticket in tickets] == expected
    assert len(tickets) == 513
    assert len({ticket.intent for ticket in tickets}) == 27
    assert sum("\n" in ticket.response for ticket in tickets) == 379


def test_bitext_runs_as_a_table(bitext):
    description = ek.Description(
        scenario="BIT-001",
        name="Intent",
        summary="A customer writes to support.",
        expected="The agent names the customer's intent.",
    )
    table = ek.CaseTable(
        ek.CaseId("bitext.intent", version=1),
        description,
        ek.load_rows(bitext, Ticket),
        episode=lambda row: ek.direct_episode(row.instruction),
        grader=lambda row: ek.one_response_grader(
            ek.GraderId("bitext.intent", version=1), description, ek.exact_final_text(row.intent)
        ),
    )
    run = ek.run(ek.Suite("bitext", [table]), lambda turn: "cancel_order")
    # The sample has 19 rows of each intent.
    assert (len(run.trials), run.counts["passed"], run.counts["failed"]) == (513, 19, 494)
