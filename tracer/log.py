"""Keeps the log of failures that are survived, which `-v` shows."""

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
