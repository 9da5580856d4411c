"""The exceptions of `tierce.Context`."""

from collections.abc import Sequence


class Error(RuntimeError):
    """A call has failed. The text names the call, and the rank at fault with its endpoint.

    `kind` is "InvalidInput", "Join", "Mismatch", "RankLost", "Timeout", "Aborted" or "System".
    `ranks` are those at fault.
    """

    def __init__(self, text: str, kind: str = "InvalidInput", ranks: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.kind = kind
        self.ranks = list(ranks)


class InvalidInput(Error, ValueError, TypeError):
    """An argument was refused. The context stays usable, unless other ranks made the call."""
