"""Verify, compare, list, export and report runs."""
