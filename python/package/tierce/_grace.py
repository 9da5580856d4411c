"""How long a program that is ending waits for the collectives that it has started."""

from datetime import timedelta

GRACE_AT_EXIT = timedelta(seconds=10)
GRACE_IN_FAILURE = timedelta(seconds=2)
