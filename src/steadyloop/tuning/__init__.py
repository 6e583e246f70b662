"""Hyperparameter sweeps whose trials survive a kill."""
