"""`keepline erase`."""

import getpass
import sys
from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import find_place, with_streams
from keepline.cli.forget import confirm, list_sessions, report_on_stores
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.limits import MAX_ERASED_BYTES
from keepline.schemas.subjects import Scope
from keepline.schemas.textfiles import decode_text

commands = typer.Typer()

# Room for the longest value in UTF-32, with white space around it.
_MOST_BYTES_READ = 8 * MAX_ERASED_BYTES


@commands.command()
def erase(
    agent: options.Agent,
    session: options.SessionName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
) -> None:
    """Replace one value, read from standard input, with a marker throughout a session and its copies. Refs stay."""
    from keepline.ops.copies import find_spread
    from keepline.ops.erase import count_holders, erase_value

    scope = Scope.named(agent, session)
    place = find_place(url, data, config, scope, changes=True)
    value, named = _read_value(), f"the session {quoted(session)} of the agent {quoted(agent)}"
    with place.running() as settings:
        held_by = output.count(with_streams(settings, lambda streams: count_holders(streams, scope, value)), "event")
        spread = with_streams(settings, lambda streams: find_spread(streams, scope, value))
        list_sessions("These related sessions hold the value too, and lose it", spread.reached)
        list_sessions("These unnamed conversations hold it too, and keep it unless you erase it there", spread.left)
        if spread.unsearched:
            output.note(f"keepline: the value may be left in a child, a follower or a fork: {spread.unsearched}")
        named += f", and from {output.count(len(spread.reached), 'related session')}" if spread.reached else ""
        if not yes:
            if not sys.stdin.isatty():
                raise bad_request(
                    f"the value is in {held_by}. Nothing was erased, since nobody can be asked; pass --yes"
                )
            confirm(f"the value from {held_by} of {named}")
        tombstones = with_streams(settings, lambda streams: erase_value(streams, scope, value, spread.reached))
        report_on_stores(settings, place, tombstones)
    output.say(f"erased the value from {held_by} of {named}")


def _read_value() -> str:
    """Without the white space around it, such as the line break that `echo` adds."""
    if sys.stdin is None:
        raise bad_request("standard input is closed; the value is read from there")
    if sys.stdin.isatty():
        return getpass.getpass("The value to erase (it is not shown): ").strip()
    if len(given := sys.stdin.buffer.read(_MOST_BYTES_READ + 1)) > _MOST_BYTES_READ:
        raise bad_request(f"the value has more than {MAX_ERASED_BYTES:,} bytes, which is the limit")
    return decode_text(given).strip()
