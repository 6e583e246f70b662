"""Go back to a step of a run: replay it, explain it, audit the run, fork it, or rewind it."""
