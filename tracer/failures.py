"""A failure is either shown to the user, or survived and logged. `-v` shows the log."""

import logging
from contextlib import AbstractContextManager

log = logging.getLogger("tracer")


class survived(AbstractContextManager[None, bool]):
    """Goes on after the block if it raises one of the errors, and logs what could not be done."""

    def __init__(self, action: str, *errors: type[BaseException]) -> None:
        self._action = action
        self._errors = errors

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, self._errors):
            log.debug("could not %s: %s", self._action, error, stacklevel=2)
        return isinstance(error, self._errors)


class Failure(Exception):
    """A failure is something that the user can fix, and has a cause and what to do next."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause}. {self.next_step}"


class NotRead(Exception):
    """Something was left unread, and the text is the cause, in words for the user."""


def explain(error: BaseException) -> str:
    """Puts any error in words for the user. One that we did not foresee is named by its type too."""
    if isinstance(error, Failure | NotRead):
        return str(error)
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {str(error)[:200]}"
