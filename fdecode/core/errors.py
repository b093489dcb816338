"""The one error that fdecode raises."""

from typing import Any


class DecodeError(ValueError):
    """Bad input, a model that cannot be served, or a row that failed.

    When rows failed during decoding, `state` is the last `State`, in which the other rows are whole.
    """

    def __init__(self, message: str, *, state: Any = None) -> None:
        super().__init__(message)
        self.state = state
