"""Write to the standard streams in a way that cannot end a run."""

from __future__ import annotations

import contextlib
import os
from typing import TextIO


def write(stream: TextIO | None, text: str, *, flush: bool = True) -> None:
    """Write text, escaping what the stream cannot encode and dropping what it cannot take."""
    if stream is None:
        return
    try:
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(encodable(text, stream))
        if flush:
            stream.flush()
    except BrokenPipeError:
        _discard(stream)
    except (OSError, ValueError):  # A terminal that hung up, a full disk or a closed file.
        pass


def encodable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def is_terminal(stream: TextIO | None) -> bool:
    """Tell whether the stream is a terminal that can move its cursor."""
    try:
        return stream is not None and os.isatty(stream.fileno()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, OSError, ValueError):
        return False


def _discard(stream: TextIO) -> None:
    # The reader is gone for good. Left alone, the text still in the buffer would fail the script's own
    # next print, or turn its exit status into 120.
    with contextlib.suppress(AttributeError, OSError, ValueError), open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())
