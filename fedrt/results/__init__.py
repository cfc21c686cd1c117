"""The run folder, the metrics, and the ways to watch a run."""
