"""What one look at the host has asked the kernel, so that a timer can ask the same again."""

import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Question = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and its arguments

_CHUNK_BYTES = 2**16


class Failure(NamedTuple):
    """The answer of a function that raised OSError."""

    errno: int | None


class Questions:
    def __init__(self) -> None:
        self.answers: dict[Question, Any] = {}
        self.inspected: set[str] = set()  # Of these paths the whole status was given out.
        self.are_repeatable = True  # The same answers would give the same result.

    def ask(self, function: Callable[..., T], *arguments: Hashable) -> T:
        try:
            answer = function(*arguments)
        except OSError as error:
            self._note((function, arguments), Failure(error.errno))
            raise
        self._note((function, arguments), answer)
        return answer

    def _note(self, question: Question, answer: object) -> None:
        first = self.answers.setdefault(question, answer)
        if first is not answer and first != answer:
            self.are_repeatable = False


def read_file(path: str) -> bytes:
    """Raises OSError. It makes half the system calls that `open` does."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        chunks = []
        while chunk := os.read(descriptor, _CHUNK_BYTES):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        os.close(descriptor)
