"""What the quality measure asks of a way to build prompts."""

from collections.abc import Callable
from typing import Protocol

from keepline.pipeline.formats.neutral import Json


class ScoredPolicy(Protocol):
    def add(self, message: Json, headers: dict[str, str]) -> None:
        """Take the history's next chat message, which is shared with other policies and must not be changed."""

    def prompt(self) -> Json:
        """An OpenAI chat request for the history so far: "messages", and perhaps "tools"."""


# Takes the budget. Each history gets a policy of its own.
PolicyFactory = Callable[[int], ScoredPolicy]
