"""The help desk with its retriever, and with one that lost its term weights."""

from helpdesk.retrieval import Retriever, load_articles

import evalkit as ek


def create_agent(*, use_idf: bool) -> ek.Agent:
    articles = load_articles()
    retriever = Retriever(articles, use_idf=use_idf)

    def answer(turn: ek.Turn) -> ek.Reply:
        ranking = retriever.search(turn.text)
        return ek.Reply(articles[ranking[0]], output=ranking)

    return answer


bm25 = ek.Target("bm25", lambda: create_agent(use_idf=True))
degraded = ek.Target("degraded", lambda: create_agent(use_idf=False))
