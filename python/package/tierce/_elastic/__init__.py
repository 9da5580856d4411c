"""Training while machines come and go. `docs/elastic.md` is the guide."""

from .job import Attempt, Elastic

__all__ = ["Attempt", "Elastic"]
