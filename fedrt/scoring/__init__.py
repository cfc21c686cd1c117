"""Metrics: each batch is reduced to a tally, and scores are computed from joined tallies."""

from fedrt.scoring.scorer import Scorer, metric_name
from fedrt.scoring.tallies import Kind, Score, Tally, join

__all__ = ["Kind", "Score", "Scorer", "Tally", "join", "metric_name"]
