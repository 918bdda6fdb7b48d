"""The report: one page that has no script and fetches nothing."""

from keepline.dashboard.chart import chart
from keepline.dashboard.gather import Gathered
from keepline.dashboard.rendering import render
from keepline.dashboard.treemap import treemap
from keepline.schemas.inspection import Weight
from keepline.schemas.requests import AssembleRequest

_BEFORE_THE_FIRST_WORD = ("system text", "tools", "tool catalogue", "keepline's tools", "skills", "memory")


def page(agent: str, session: str, request: AssembleRequest, weight: Weight, gathered: Gathered) -> str:
    moments = gathered.moments
    return render(
        "report.html",
        agent=agent,
        session=session,
        request=request,
        weight=weight,
        gathered=gathered,
        history=moments[-1].history_tokens if moments else 0,
        evictions=gathered.evicted,
        startup=sum(weight.sections[name] for name in _BEFORE_THE_FIRST_WORD),
        treemap=treemap(weight),
        chart=chart(moments, gathered.evictions, gathered.head, request.budget),
    )
