"""What the service can do to a repository. A `LookupError` is a call that failed."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from service.repository import MAIN, Issue, Repository


def _get_issue(repo: Repository, number: int) -> Issue:
    if number not in repo.issues:
        raise LookupError(f"There is no issue #{number}.")
    return repo.issues[number]


def _get_files(repo: Repository, branch: str) -> dict[str, str]:
    if branch not in repo.branches:
        raise LookupError(f"There is no branch {branch}.")
    return repo.branches[branch]


def list_issues(repo: Repository) -> dict[int, str]:
    return {number: issue.title for number, issue in repo.issues.items() if issue.open}


def read_issue(repo: Repository, number: int) -> dict[str, Any]:
    return asdict(_get_issue(repo, number))


def list_labels(repo: Repository) -> list[str]:
    return list(repo.labels)


def search_code(repo: Repository, terms: list[str]) -> list[str]:
    """The paths that hold any of the terms, best first."""
    hits = {
        path: sum(term.lower() in f"{path} {text}".lower() for term in terms)
        for path, text in _get_files(repo, MAIN).items()
    }
    return sorted(filter(hits.get, hits), key=lambda path: -hits[path])


def read_file(repo: Repository, path: str) -> str:
    return _get_files(repo, MAIN)[path]


def read_memory(repo: Repository) -> list[str]:
    return list(repo.memory)


def create_issue(repo: Repository, title: str) -> None:
    repo.issues[max(repo.issues, default=0) + 1] = Issue(title)


def comment_on_issue(repo: Repository, number: int, text: str) -> None:
    _get_issue(repo, number).comments.append(text)


def close_issue(repo: Repository, number: int) -> None:
    _get_issue(repo, number).open = False


def assign_issue(repo: Repository, number: int, assignee: str) -> None:
    _get_issue(repo, number).assignee = assignee


def add_label(repo: Repository, number: int, label: str) -> None:
    _get_issue(repo, number).labels.append(label)


def remove_label(repo: Repository, number: int, label: str) -> None:
    issue = _get_issue(repo, number)
    issue.labels = [other for other in issue.labels if other != label]


def create_branch(repo: Repository, branch: str) -> None:
    repo.branches[branch] = dict(_get_files(repo, MAIN))


def push_commit(repo: Repository, branch: str, files: dict[str, str]) -> None:
    _get_files(repo, branch).update(files)


def delete_branch(repo: Repository, branch: str) -> None:
    _get_files(repo, branch)
    del repo.branches[branch]


def open_pull_request(repo: Repository, branch: str, title: str) -> None:
    _get_files(repo, branch)
    repo.pull_requests[branch] = title


def merge_pull_request(repo: Repository, branch: str) -> None:
    if repo.pull_requests.pop(branch, None) is None:
        raise LookupError(f"There is no pull request from {branch}.")
    _get_files(repo, MAIN).update(_get_files(repo, branch))


def write_memory(repo: Repository, note: str) -> None:
    repo.memory.append(note)


def _index_by_name(*tools: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {tool.__name__: tool for tool in tools}


READS = _index_by_name(list_issues, read_issue, list_labels, search_code, read_file, read_memory)
WRITES = _index_by_name(
    create_issue,
    comment_on_issue,
    close_issue,
    assign_issue,
    add_label,
    remove_label,
    create_branch,
    push_commit,
    delete_branch,
    open_pull_request,
    merge_pull_request,
    write_memory,
)
