"""Noticing that a prompt lacks part of its request. A host never sees a prompt's warnings, so it could not tell."""

from keepline.client import Context
from keepline.gateway.formats.wire import Wire
from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.formats.tools import read_tools
from keepline.pipeline.formats.unread import check_all_read
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, quoted


class Unreadable(Exception):
    """The provider may understand the request all the same, so it is sent as it came."""


def check_all_was_read(wire: Wire, context: Context) -> None:
    for item in context.request.get("input", ()):
        # keepline puts its own copy in place of every reference that it knows.
        if item.get("type") == "item_reference" and str(item.get("id")).startswith("fc_"):
            raise Unreadable(f"only the provider has the call {quoted(item['id'])}")
    # Reading a long history again is slow. The rejected event may be one that the host has since dropped.
    if any(" was rejected: " in warning for warning in context.warnings):
        check_readable(wire)


def check_readable(wire: Wire) -> None:
    try:
        read_tools(jsontext.dumps(wire.tools))
        for message in wire.history():
            check_all_read(read_message(wire.format, jsontext.dumps(message)))
    except KeeplineError as error:
        raise Unreadable(error.message) from None
