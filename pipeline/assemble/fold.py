"""`step(view, item)`: the one way in which a view changes."""

from keepline.pipeline.assemble import append, etags, evict
from keepline.pipeline.assemble.directives import apply_directive
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.view import View
from keepline.pipeline.log import Lineage
from keepline.pipeline.startup import plan as startup
from keepline.schemas.records import Item, Reading

# The next prompt is not the measured one, so a corrected estimate keeps a margin.
_USAGE_MARGIN = 1.05
_LARGEST_SCALE = 4.0
# No tokenizer explains usage this far above the model's factor, but a provider's own searches do.
_IMPLAUSIBLE = 2.0


def start(frame: Frame) -> View:
    view = View(scale=frame.profile.factor)
    startup.begin(view, frame)
    return view


def step(view: View, frame: Frame, item: Item, lineage: Lineage) -> None:
    view.head = item.position
    if item.rejected:
        return
    reading = item.reading
    if reading.kind == "message":
        if reading.input_tokens and reading.role == "assistant":
            _correct_scale(view, frame, reading)
        append.add_message(view, frame, frame.in_vocabulary(item), lineage)
    elif reading.directive:
        apply_directive(view, frame, item, reading.directive, lineage)
    startup.observe(view, frame, item)
    if evict.is_due(view, frame):
        evict.evict(view, frame)


def _correct_scale(view: View, frame: Frame, reading: Reading) -> None:
    etag = etags.read_etag(reading.prompt)
    if etag:
        if etag.counter != etags.counter_name(frame.profile, frame.format) or not etag.counted:
            return
        # The allowance for the provider's hidden tool prompt errs high, which would make all text look cheaper.
        cautious = (reading.input_tokens + frame.profile.hidden_tool_tokens) / etag.counted
        ratio, least = reading.input_tokens / etag.counted, max(min(cautious, frame.profile.factor), 1.0)
    elif not view.evictions and reading.format == frame.format:
        # Without an etag the prompt is known only while it is the whole history, and the model not at all.
        ratio, least = reading.input_tokens / evict.total(view), frame.profile.factor
    else:
        return
    scale = min(max(ratio * _USAGE_MARGIN if ratio > 1 else ratio, least), _LARGEST_SCALE)
    if ratio > _IMPLAUSIBLE * frame.profile.factor:
        # It must leave room for a prompt, or no later report could ever put it right.
        fixed = view.startup.cost + evict.opening_cost(view)
        scale = min(scale, max(view.scale, frame.policy.low_water * frame.budget / fixed))
    view.scale = scale
