"""Show two habits of the source on the API pages: bare doctests, and the comment on a dataclass field's line."""

import re

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_attribute_instance(self, *, attr, agent, **_):
        if attr.docstring is None and agent.current.is_class:
            comment = attr.lines[-1].partition("  # ")[2]
            if comment and not comment.startswith(("noqa", "type:")):
                text = comment[0].upper() + comment[1:].removesuffix(".") + "."
                attr.docstring = griffe.Docstring(text, parent=attr)
