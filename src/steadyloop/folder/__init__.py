"""The run folder: its record, lock, history and checkpoints."""
