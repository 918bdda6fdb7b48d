"""Filling the templates, so that a string is always text and never markup."""

import re

import jinja2
from markupsafe import Markup

from keepline.dashboard import figures
from keepline.schemas.jsontext import well_formed

# Controls, and the marks that would turn the text around them backwards.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNSEEN.sub("\ufffd", well_formed(value).replace("\r\n", "\n"))
    return round(value, 3) if isinstance(value, float) else "" if value is None else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("keepline.dashboard"),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FILTERS = ("number", "counted", "short", "percent", "dollars", "cost", "cache_remark", "ago", "how_long_ago", "moment")
_TEMPLATES.filters |= {name: getattr(figures, name) for name in _FILTERS}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
