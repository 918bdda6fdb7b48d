"""Adding up the gateways' reports of requests that passed through, each report once."""

from typing import NamedTuple

import msgspec

from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.passed import REASONS, Passed, PassedReport

GATEWAYS_REMEMBERED = 256


class PassedCounts(msgspec.Struct, frozen=True):
    """All that is stored for one agent."""

    reasons: dict[str, Passed] = {}
    # For the gateways that reported last, when each made its newest report.
    gateways: dict[str, int] = {}


class PassedRow(NamedTuple):
    agent: str
    reason: str
    requests: int
    last_ms: int

    @property
    def why(self) -> str:
        # A later release may have stored a reason that this one has no words for.
        return REASONS.get(self.reason, self.reason)


def with_report(counts: PassedCounts, report: PassedReport, now_ms: int) -> PassedCounts:
    """The same counts if they hold the report already."""
    if unknown := report.reasons.keys() - REASONS.keys():
        raise bad_request(f"{quoted(min(unknown))} is no reason for a request to pass through")
    if report.made_ms <= counts.gateways.get(report.gateway, 0):
        return counts
    gateways = counts.gateways | {report.gateway: report.made_ms}
    if len(gateways) > GATEWAYS_REMEMBERED:
        oldest = min(gateways, key=gateways.__getitem__)
        if report.made_ms == gateways.pop(oldest):
            raise bad_request(f"{GATEWAYS_REMEMBERED} gateways have reported since, so this report may be a repeat")
    # A gateway whose clock is ahead must not hide the times of later requests.
    added = {
        reason: Passed(one.requests, min(one.last_ms, now_ms)).plus(counts.reasons.get(reason))
        for reason, one in report.reasons.items()
    }
    return PassedCounts(counts.reasons | added, gateways)
