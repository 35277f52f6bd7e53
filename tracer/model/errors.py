"""Defines the one kind of error that users are shown."""


class Failure(Exception):
    """A failure is something that the user can fix, and has a cause and what to do next."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause}. {self.next_step}"
