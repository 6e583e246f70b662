"""Open pdb in the script's own loop, at the first line of the iteration that is about to begin."""

from __future__ import annotations

import pdb
import sys
from types import FrameType
from typing import Any

from steadyloop.checks.carried import consuming_frame


def break_in_loop() -> None:
    """Call it within a loop's generator."""
    frame = consuming_frame()
    assert frame is not None

    def at_next_line(frame: FrameType, event: str, argument: Any) -> Any:
        if event != "line":
            return at_next_line
        debugger = pdb.Pdb()
        debugger.set_trace(frame)
        return debugger.trace_dispatch(frame, event, argument)

    frame.f_trace = at_next_line
    sys.settrace(lambda *_: None)  # Python calls a frame's own function only while there is a global one.
