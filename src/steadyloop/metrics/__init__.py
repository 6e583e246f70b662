"""Means, logged rows and evaluation."""
