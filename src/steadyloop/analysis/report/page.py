"""Put the data, the scripts and the style into one HTML page that may load nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any

from steadyloop.errors import import_extra

_SCRIPTS = ("text.js", "series.js", "charts.js", "curves.js", "tables.js", "time.js", "media.js", "report.js")


def encode(data: Any) -> str:
    """JSON in ASCII, with no character that could end a script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


class Page:
    """Everything but the data, which is the only way in for a user's text."""

    def __init__(self) -> None:
        import_extra("plotly", "report")
        library = import_extra("plotly.offline", "report").get_plotlyjs()
        # A browser hashes a script after it has made its line ends uniform.
        scripts = [library.replace("\r\n", "\n"), *map(_own, _SCRIPTS)]
        hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
        self._parts = {
            "allowed": " ".join(f"'sha256-{digest}'" for digest in hashes),
            "scripts": "\n".join(f"<script>{script}</script>" for script in scripts),
            "style": _own("report.css"),
        }

    def render(self, data: dict[str, Any]) -> bytes:
        return Template(_own("report.html")).substitute(self._parts, data=encode(data)).encode()


def _own(name: str) -> str:
    return files("steadyloop.analysis.report").joinpath(name).read_text(encoding="utf-8")
