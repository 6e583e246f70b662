"""The `steadyloop` command."""

from steadyloop.cli.command import main

__all__ = ["main"]
