"""Building HTML so that a string is always text: only what `tag` made is markup."""

import html
import re
from collections.abc import Iterable

from keepline.schemas.jsontext import well_formed

# Controls, and the marks that would turn the text around them backwards.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_VOID = frozenset({"meta", "input"})


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"]


def tag(element: str, /, *content: Content, **attributes: object) -> Markup:
    """`class_` is written `class`, and `stroke_width` `stroke-width`. An attribute that is None is left out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_text(f"{value:.1f}" if isinstance(value, float) else str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>" + ("" if element in _VOID else f"{_joined(content)}</{element}>"))


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _text(content)
    return "".join(map(_joined, content))


def _text(text: str) -> str:
    return html.escape(_UNSEEN.sub("\ufffd", well_formed(text)))
