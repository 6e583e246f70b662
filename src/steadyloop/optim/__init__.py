"""Updates, averages of weights, and schedules."""
