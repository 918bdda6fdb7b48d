"""Events that steer the view: `task`, `pin`, `unpin`, `share`, `summary` and `score`.

`retract`, `drop` and `rewind` change which items the fold is given.
"""

from keepline.pipeline.assemble.fold import append
from keepline.pipeline.assemble.state import quotes, wording
from keepline.pipeline.assemble.state.blocks import Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.session.log import Lineage, result_indexes
from keepline.pipeline.session.summary import still_holds
from keepline.schemas.records import Directive, Item
from keepline.schemas.refs import Ref, parse_ref


def apply_directive(view: View, frame: Frame, item: Item, directive: Directive, lineage: Lineage) -> None:
    kind = item.reading.kind
    if kind == "task":
        _end_task(view)
    elif kind == "share" and not directive.ref:
        _announce(view, frame, item)
    elif kind == "rewind":
        # An agent takes back its own history. What teammates sent meanwhile was still sent.
        for passed in frame.log.items(parse_ref(directive.ref, item.position - 1).last + 1, item.position - 1):
            if passed.reading.kind == "share" and not passed.rejected and not lineage.hides(passed.position):
                _announce(view, frame, passed)
    elif kind in ("pin", "unpin", "summary", "score"):
        ref = parse_ref(directive.ref, item.position - 1)
        if kind == "pin":
            _pin(view, frame, item.position, ref, lineage)
        elif kind == "summary":
            if still_holds(frame.log, item, lineage):
                view.record.offer_summary(ref.first, ref.last, item.position, directive.text)
        elif kind == "score":
            view.record.set_score(ref.first, ref.last, directive.score)
        else:
            for entry in _entries_at(view, ref):
                entry.keep, entry.why = "", "unpinned"
                view.rules.forget(entry.position)


def _announce(view: View, frame: Frame, share: Item) -> None:
    directive, ref, opening = share.reading.directive, str(share.position), view.opening
    if directive and not directive.ref:
        lead = wording.shared(ref, directive.text)
        quotes.add_quote(view, frame, share.position, quotes.expand_arguments(ref), lead).notice = "share"
        # A share may come before its receiver has started, whose system text still opens the prompt.
        view.opening = opening


def _end_task(view: View) -> None:
    view.first_request = 0
    view.rules.end_task()
    for _, entry in view.entries():
        if entry.keep == "human" or (entry.labels.half_life == "task" and entry.keep in ("skill", "plan")):
            # A request stays with its outcome for a while, and leaves its rules behind when it goes.
            entry.keep, entry.why = "passing" if entry.labels.origin == "human" else "", "its task ended"


def _entries_at(view: View, ref: Ref) -> list[Entry]:
    entries = [entry for _, entry in view.entries() if ref.first <= entry.position <= ref.last]
    if ref.result is None:
        return entries
    return [entry for entry in entries if entry.kind == "result" and entry.ref in (str(ref), str(ref.first))]


def _pin(view: View, frame: Frame, position: int, ref: Ref, lineage: Lineage) -> None:
    """What is no longer shown whole comes back here, so that earlier messages keep their bytes."""
    item = frame.in_vocabulary(frame.log.item(ref.first))
    if item.rejected or lineage.hides(ref.first):
        return
    results = result_indexes(item)
    missing = {
        entry.index: entry
        for entry in append.entries_of(frame, item)
        if entry.kind != "thinking"
        and (ref.result is None or entry.index == results[ref.result - 1])
        and not (entry.kind == "result" and lineage.hides(ref.first, results.index(entry.index) + 1))
    }
    for entry in _entries_at(view, ref):
        if entry.level == "full" and entry.index in missing:
            del missing[entry.index]
            entry.keep, entry.replaced_by = "opening" if entry.keep == "opening" else "pinned", ""
    entries = list(missing.values())
    for entry in entries:
        entry.keep = "pinned"
    if not entries:
        return
    if item.reading.role in ("system", "user") and not results:
        view.opening = False
        append.add_input(view, frame, item, entries, position)
        return
    block = quotes.add_quote(view, frame, position, quotes.expand_arguments(str(ref)), wording.pinned_again(str(ref)))
    for entry in entries:
        entry.answered = True
        append.forget_hidden_call(entry, lineage)
        append.add_quoted(view, frame, block, entry)
