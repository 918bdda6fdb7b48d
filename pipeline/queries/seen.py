"""Whether a prompt that is made again is the one that its step was given and, if not, why."""

from keepline.pipeline.assemble.views import CachedView
from keepline.pipeline.session import steps
from keepline.pipeline.session.ledger import Ledger
from keepline.schemas.inspection import Seen
from keepline.schemas.refs import parse_steps
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.usage import Asked

_AS_IT_CAME = "The gateway sent the host's own request as it came, so the model saw the whole history."


def seen_by_its_step(ledger: Ledger, found: CachedView, request: AssembleRequest) -> Seen | None:
    """None if no step has answered the prompt."""
    log, head = found.view.frame.branch.log, found.view.head
    named = parse_steps(str(request.at))
    span = next(steps.spans(log, ledger.head, named.last if named else steps.begun_by(log, head) + 1), None)
    if span is None or span.prompt_at != head:
        return None
    asked, etag = span.turn.asked or Asked(), span.turn.etag
    changes = _changes(asked, request)
    if asked.sent == "as-it-came":
        if changes:
            return Seen(span.number, "differs", f"{_AS_IT_CAME} This prompt is for {changes}.")
        return Seen(span.number, "as it came", _AS_IT_CAME)
    if not etag:
        return Seen(span.number, "rebuilt", "The step did not record its prompt, so the model may have seen another.")
    if etag == found.prompt().etag and asked.sent:
        why = "The gateway sent this, with the host's own copy of its tools and of each message that is whole."
        return Seen(span.number, "same content", why)
    if etag == found.prompt().etag:
        return Seen(span.number, "exact", "These are the bytes that keepline gave for this step.")
    if changes:
        why = f"this one is for {changes}"
    elif not asked.budget:
        why = "the step did not record the budget, the format and the model that it asked for"
    elif asked.policy and asked.policy != found.view.frame.fingerprint:
        why = "the policy has changed since, by a setting or a release"
    elif ledger.erased:
        why = "the request is the same, but a value has been erased from the session"
    else:
        why = "the request is the same, and the log does not say why. Erased text or new labels would do that"
    return Seen(span.number, "differs", f"The model saw another prompt: {why}.")


def _changes(asked: Asked, request: AssembleRequest) -> str:
    """How the request differs from the recorded one. A policy's name covers the model, so these are asked first."""
    if not asked.budget:
        return ""
    changes = []
    if request.budget != asked.budget:
        changes.append(f"a budget of {request.budget:,} in place of {asked.budget:,}")
    if asked.format and request.format != asked.format:
        changes.append(f"the format {request.format} in place of {asked.format}")
    if request.model != asked.model:
        model = f"the model {request.model}" if request.model else "no model"
        changes.append(f"{model} in place of {asked.model or 'none'}")
    if request.recall != asked.recall:
        changes.append(f"a request {'with' if request.recall else 'without'} the recall tools")
    return ", and ".join(changes)
