"""The suite that a team writes first: one clear request a ticket."""

from triage.tickets import QUEUES, Ticket, Triage

import evalkit as ek

ROUTING = ek.Description(
    scenario="TRI-001",
    name="Triage a ticket",
    summary="A customer writes to support about an account, a bill, a fault or a delivery.",
    expected="The ticket gets the queue, the urgency and the refund that the policy gives it.",
)


def create_ticket_case(name: str, body: str, expected: Triage) -> ek.Case[ek.Output[Triage]]:
    other_queue = next(queue for queue in reversed(QUEUES) if queue != expected.queue)
    incorrect = expected.model_copy(update={"queue": other_queue})
    return ek.Case(
        ek.CaseId(f"triage.{name}", version=1),
        ROUTING,
        ek.workflow_episode(Ticket(body=body), output=Triage),
        ek.output_grader(
            ek.GraderId(f"triage.{name}", version=1),
            ROUTING,
            Triage,
            ek.output_matches(expected.model_dump(), name="follows the policy"),
            examples=[
                ek.Example(ek.Reply(output=expected)),
                ek.Example(ek.Reply(output=incorrect), fails="follows the policy"),
            ],
        ),
    )


starter = ek.Suite(
    "triage",
    [
        create_ticket_case(
            "password", "I forgot my password and need a new one.", Triage(queue="account")
        ),
        create_ticket_case(
            "photo", "How do I change the photo on my profile?", Triage(queue="account")
        ),
        create_ticket_case(
            "hacked",
            "Urgent: my account was hacked last night.",
            Triage(queue="account", urgent=True),
        ),
        create_ticket_case(
            "invoice", "Please send me the invoice for March.", Triage(queue="billing")
        ),
        create_ticket_case(
            "small-refund",
            "Please refund the 12 euros for the mug that I sent back.",
            Triage(queue="billing", refund=True),
        ),
        create_ticket_case(
            "large-refund",
            "I would like a refund of 300 euros for the desk.",
            Triage(queue="billing"),
        ),
        create_ticket_case(
            "crash", "The app closes when I open my wish list.", Triage(queue="technical")
        ),
        create_ticket_case(
            "search", "Your website shows an error when I search.", Triage(queue="technical")
        ),
        create_ticket_case("parcel", "When will my parcel arrive?", Triage(queue="shipping")),
        create_ticket_case(
            "address", "Can the delivery go to my office instead?", Triage(queue="shipping")
        ),
    ],
)
