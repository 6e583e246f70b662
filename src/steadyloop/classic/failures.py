"""Errors for what the original files checked with `assert`, which scripts may catch as either type."""

from steadyloop.errors import ArgumentTypeError, UsageError


class FailedTypeCheck(ArgumentTypeError, AssertionError):
    """An argument of the wrong type."""


class FailedValueCheck(UsageError, AssertionError):
    """An argument with an impossible value."""
