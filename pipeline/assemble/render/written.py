"""Blocks in the provider's format. Each is written once, and again only if something that it depends on has changed."""

from typing import NamedTuple

import msgspec

from keepline.pipeline.assemble.blocks import Block
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.opening.references import names_tools, with_loads
from keepline.pipeline.assemble.opening.state import Load, Opening
from keepline.pipeline.assemble.render.linked import show_linked
from keepline.pipeline.assemble.ties import Ties
from keepline.pipeline.formats.anthropic import citations
from keepline.pipeline.formats.writer import Writer
from keepline.schemas.jsontext import dumps_well_formed


class Form(NamedTuple):
    """A block, with all else that decides how it is written."""

    block: Block
    ties: Ties | None
    with_reasoning: bool
    loads: list[Load]


class Written(msgspec.Struct):
    form: Form
    messages: list[bytes]
    roles: list[str | None]
    warnings: tuple[str, ...]
    # The documents in it that a citation may name, and whether it has citations.
    sources: tuple[citations.CitedSource, ...]
    cites: bool
    # It must be written again when the request's tools change.
    names_tools: bool
    # Its entry in a list of blocks, once a proxy has asked for that.
    described: bytes = b""


def write(form: Form, opening: Opening, frame: Frame, writer: Writer) -> Written:
    warnings: list[str] = []
    neutral = show_linked(form.block, form.ties, frame, form.with_reasoning, warnings.append)
    loading = with_loads(opening, frame, form.block, neutral)
    messages = writer.block(loading, warnings.append) if loading else []
    citable = messages if writer.format == "anthropic" else []
    return Written(
        form,
        [*map(dumps_well_formed, messages)],
        [*map(writer.role_of, messages)],
        tuple(warnings),
        tuple(source for message in citable for source in citations.sources_in(message)),
        any(map(citations.cites, citable)),
        names_tools(neutral),
    )
