"""Say how and where a run ended that did not finish."""

from __future__ import annotations

import re
from itertools import dropwhile
from typing import Any

from steadyloop.masking import mask_urls
from steadyloop.trackers.wording import printable

_VERBS = {"failed": "failed", "crashed": "was killed", "pruned": "was pruned", "stopped": "was stopped"}
_FRAME = re.compile(r'^[ |]+File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|lib[/\\]python[\d.]+|src[/\\]steadyloop)[/\\]")
_DIRECTORIES = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'"<>]+)+[/\\](?=[^\s/\\'"])""")


def ending(status: str, step: int, error: Any) -> dict[str, Any] | None:
    """None for a run that has finished or is still going."""
    if status not in _VERBS:
        return None
    message, place = cause(error) if status == "failed" and isinstance(error, str) else ("", "")
    if status == "crashed":
        message = "It recorded no error, and may have gone on a little after the last step that it wrote."
    return {"step": step, "text": _VERBS[status], "error": message, "place": place}


def cause(traceback: str) -> tuple[str, str]:
    """The error, and the script's own line that was running. The page is passed on, so it gets no directories or code.

    >>> cause('Traceback:\\n  File "/home/ada/train.py", line 9, in main\\n    load()\\nOSError: no /data/ada/x.npy')
    ('OSError: no …/x.npy', 'train.py, line 9, in main')
    """
    frames = list(_FRAME.finditer(traceback))
    lines, place = traceback.splitlines(), ""
    if frames:
        below = traceback[frames[-1].end() :].splitlines()[1:]
        lines = list(dropwhile(lambda line: re.match(r"( *\| )?  ", line) and not re.match(r" *\| \S", line), below))
        path, line, function = next((x for x in reversed(frames) if not _LIBRARY.search(x[1])), frames[-1]).groups()
        file = re.split(r"[/\\]", path)[-1]
        place = f"{file}, line {line}, in {function}"
    message = "\n".join(printable(_DIRECTORIES.sub("…/", mask_urls(line))) for line in lines)
    return message.strip(), printable(place)
