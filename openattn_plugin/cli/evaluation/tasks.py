"""Documents, and the questions that are put to each once it has been indexed."""

from collections.abc import Callable
from typing import NamedTuple


class Question(NamedTuple):
    text: str
    answer_start: str | None  # How the model's turn begins. With None, it goes on with the question in the same turn.
    most_tokens: int
    score: Callable[[str], float]  # From 0 to 1.
    expected: tuple[str, ...]  # Once the answer holds them all, no more of it can change the score.


class Case(NamedTuple):
    document: str
    questions: list[Question]
