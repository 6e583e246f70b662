"""Errors for what the original files checked with `assert`, which scripts may catch as either type."""

from steadyloop.errors import UsageError


class FailedTypeCheck(UsageError, TypeError, AssertionError):
    """An argument of the wrong type."""


class FailedValueCheck(UsageError, AssertionError):
    """An argument with an impossible value."""
