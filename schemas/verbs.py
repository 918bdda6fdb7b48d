"""The verbs that an assembler answers, each with the shape of its request."""

from keepline.schemas import inspection, requests
from keepline.schemas.inspection import ExplainRequest

VERBS: dict[str, type[requests.Request]] = {
    "assemble": requests.AssembleRequest,
    "expand": requests.ExpandRequest,
    "search": requests.SearchRequest,
    "load": requests.LoadRequest,
    "state": requests.StateRequest,
    "explain": ExplainRequest,
    "weigh": inspection.WeighRequest,
    "timeline": inspection.TimelineRequest,
}
# The verbs that keep to one assembler when a store has several. `state` needs no view, and it is by its subject that
# commands learn a session's shard.
PARTITIONED_VERBS = tuple(verb for verb in VERBS if verb != "state")
