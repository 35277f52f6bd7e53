"""Names what a tensor is for."""

import enum


class Category(enum.IntEnum):
    UNKNOWN = 0
    PARAMETER = 1
    GRADIENT = 2
    OPTIMIZER_STATE = 3
    ACTIVATION = 4
    INPUT = 5
    TEMPORARY = 6
    AUTOGRAD_DETAIL = 7

    @property
    def label(self) -> str | None:
        """Returns the name that JSON has for it."""
        return self.name.lower() if self else None
