"""The scale: real tokens for each counted one. It is the model's factor, until the provider reports usage."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.opening.lists import toolbox_at
from keepline.pipeline.record.sizes import UsageReport
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.session import etags

# The next prompt is not the measured one, so a corrected estimate keeps a margin.
_USAGE_MARGIN = 1.05
_LARGEST_SCALE = 4.0
# No tokenizer explains usage this far above the model's factor, but a provider's own searches do.
_IMPLAUSIBLE = 2.0
# This far above an exact count, usage is a sum over several runs. Nearer to it, the request did hold more.
_SUMMED = 1.7


def scale_of(structure: Structure, early: Iterable[UsageReport], frame: Frame, fixed_cost: Callable[[], int]) -> float:
    """`early` are the reports that named no prompt. `fixed_cost` gives what stands before the conversation."""
    profile, scale = frame.profile, frame.profile.factor
    named = structure.sizes.reports.get(etags.counter_name(profile, frame.format), ())
    for report in sorted([*early, *named], key=attrgetter("position")):
        ratio, least = report.input_tokens / report.counted, profile.factor
        if ratio > _SUMMED and _is_counted_exactly(structure, frame):
            continue
        if report.has_etag:
            # The allowance for the provider's hidden tool prompt errs high, which would make all text look cheaper.
            least = max(min((report.input_tokens + profile.hidden_tool_tokens) / report.counted, least), 1.0)
        corrected = min(max(ratio * _USAGE_MARGIN if ratio > 1 else ratio, least), _LARGEST_SCALE)
        if ratio > _IMPLAUSIBLE * profile.factor:
            # It must leave room for a prompt, or no later report could ever put it right.
            corrected = min(corrected, max(scale, frame.policy.low_water * frame.budget / fixed_cost()))
        scale = corrected
    return scale


def _is_counted_exactly(structure: Structure, frame: Frame) -> bool:
    """What a provider's built-in tools cost is an estimate too."""
    tools = toolbox_at(frame.log, structure.equipment.tools).tools.values()
    return frame.profile.exact and not structure.sizes.has_estimates and not any(tool.hosted for tool in tools)
