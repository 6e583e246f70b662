"""Find the manual's pages, and the code samples in them."""

import dataclasses
import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("**/*.md"))]

PYTHON = ("python", "py", "python3")
SHELL = ("sh", "bash", "shell", "console")
OTHER = ("", "text", "json", "yaml", "toml", "csv")

_BLOCK = re.compile(
    r"(?:^ *<!-- not run:(?P<reason>[^\n]*)-->\n)?"
    r"^ *(?P<fence>`{3,}|~{3,}) *(?P<language>\w*)[^\n]*\n(?P<text>.*?)^ *(?P=fence) *$",
    re.MULTILINE | re.DOTALL,
)


@dataclasses.dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str
    excuse: str | None  # from `<!-- not run: REASON -->` on the line above

    @property
    def source(self):
        """The text at its line numbers, so that a traceback points into the page."""
        return "\n" * (self.line - 1) + self.text

    def compile(self):
        return compile(self.source, str(self.page), "exec", dont_inherit=True)

    def commands(self):
        lines = [line.strip() for line in self.text.replace("\\\n", " ").splitlines()]
        if self.language not in SHELL or self.language == "console":  # These show output too.
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        return [line for line in lines if line and not line.startswith("#")]


def blocks_of(page, languages=None):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            page,
            text.count("\n", 0, found.start("text")) + 1,
            found["language"],
            textwrap.dedent(found["text"]),
            found["reason"] and found["reason"].strip(),
        )
        for found in _BLOCK.finditer(text)
        if languages is None or found["language"] in languages
    ]


def steadyloop_calls(command):
    """The arguments of each call of `steadyloop` in a line of shell."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    calls, call = [], None
    for word in lexer:
        if word and not word.strip(lexer.punctuation_chars):
            call = None
        elif call is not None:
            call.append(word)
        elif word == "steadyloop" or word.endswith("/bin/steadyloop"):
            calls.append(call := [])
    return calls
