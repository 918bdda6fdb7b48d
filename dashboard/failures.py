"""For an address that cannot be shown: what is wrong with it, and the nearest ones that may be."""

from collections.abc import Mapping

from keepline.dashboard.address import NUMBERS, PageLinks, Query, read_query
from keepline.schemas.errors import KeeplineError, bad_request, quoted

_NAMES = ("agent", "session")


def read_or_explain(given: Mapping[str, str], shape: type[Query]) -> Query:
    try:
        return read_query(given, shape)
    except KeeplineError:
        names = dict.fromkeys(_NAMES, "")
        for name in NUMBERS:
            if name in given and not _is_readable(names | {name: given[name]}, shape):
                too_large = given[name].isdecimal() and given[name].strip("0")
                fault = "is too large" if too_large else "is not a whole number from 1 on"
                raise bad_request(f"{name} {quoted(given[name])} {fault}") from None
        raise


def ways_back(given: Mapping[str, str], links: PageLinks) -> dict[str, str]:
    """Links by their words, the nearest first."""
    names = {name: given[name] for name in _NAMES if name in given}
    ways = {}
    if len(names) == len(_NAMES) and given.keys() - {*_NAMES, "token"}:
        ways["Back to the session"] = links.session(names["agent"], names["session"])
    if "agent" in names:
        ways["The agent's sessions"] = links.to(agent=names["agent"])
    return ways | {"Back to the fleet": links.to()}


def _is_readable(given: Mapping[str, str], shape: type[Query]) -> bool:
    try:
        read_query(given, shape)
    except KeeplineError:
        return False
    return True
