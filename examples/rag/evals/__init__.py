"""Each question has one relevant article. The questions and articles are model-written."""

from pathlib import Path

from helpdesk.retrieval import load_articles
from pydantic import BaseModel

import evalkit as ek
from evalkit.metrics import compute_ndcg, compute_reciprocal_rank

ARTICLES = load_articles()
ABOUT = ek.Description(
    "RAG-1",
    "Find the article",
    "A customer asks a question that one help article answers.",
    "That article is retrieved, at the highest rank possible.",
)


class Question(BaseModel):
    id: str
    question: str
    article: str


def get_ranking(evidence: ek.OneResponse) -> list[str]:
    output = evidence.final.output
    return output if isinstance(output, list) else []


def quotes_source(evidence: ek.OneResponse) -> bool:
    return any(evidence.final.text == ARTICLES.get(id) for id in get_ranking(evidence)[:1])


def create_grader(row: Question) -> ek.Grader[ek.OneResponse]:
    relevant = {row.article}
    return ek.one_response_grader(
        ek.GraderId("rag.retrieval", version=1),
        ABOUT,
        ek.asserts(
            "quotes its source", "The reply is the text of the first article.", quotes_source
        ),
        ek.measures_score("mrr", lambda e: compute_reciprocal_rank(get_ranking(e), relevant)),
        ek.measures_score("ndcg@10", lambda e: compute_ndcg(get_ranking(e), relevant, k=10)),
        examples=[
            ek.Example(ek.Reply(ARTICLES[row.article], output=[row.article])),
            ek.Example(ek.Reply("No idea.", output=[row.article]), fails="quotes its source"),
        ],
    )


questions = ek.CaseTable(
    ek.CaseId("rag.retrieval", version=1),
    ABOUT,
    ek.load_rows(Path(__file__).with_name("questions.csv"), Question),
    episode=lambda row: ek.direct_episode(row.question),
    grader=create_grader,
)
suite = ek.Suite("rag", [questions])
