"""Where a run shows its progress and sends its metrics."""
