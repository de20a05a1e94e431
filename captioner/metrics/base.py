"""The base class of the caption metrics."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from captioner.metrics.references import Comparison, References

Floats = NDArray[np.float64]


class Metric(ABC):
    """A metric that is prepared once from `references`.

    Each caption yields one row of sufficient statistics, and a set of captions is scored from its rows alone. A
    bootstrap therefore resamples rows and never processes the text again.

    Attributes:
        names: The names of the scores.
        signature: The metric's settings, which are reported with its scores.
    """

    names: tuple[str, ...]
    signature: str

    def __init__(self, references: References) -> None:
        self.references = references

    @abstractmethod
    def statistics(self, comparison: Comparison) -> Floats:
        """Return an [N, statistic count] array for the N captions of `comparison`, from `references.compare`."""

    def per_image(self, statistics: Floats) -> dict[str, Floats]:
        """Return, by score name, the [N] scores of the individual rows of `statistics`."""
        return dict(zip(self.names, statistics.T, strict=True))

    def corpus(self, statistics: Floats) -> dict[str, float]:
        """Return, by score name, the aggregate score of all rows of `statistics`."""
        return {name: float(scores.mean()) for name, scores in self.per_image(statistics).items()}
