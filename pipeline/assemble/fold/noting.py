"""Brings the record up to date at the start of an eviction."""

from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.session.branch import Branch


def catch_up(view: View, frame: Frame) -> None:
    record, branch = view.record, frame.branch or Branch(frame.log, view.head)
    record.protected_tools = frame.policy.protected_tools
    for item in branch.items(record.head + 1, view.head):
        record.note(item, branch)
    record.head = view.head
    record.take_in_summaries()
    for block in view.blocks:
        if block.shape == "step":
            block.deeds = [name for at, name in record.deeds if block.first <= at <= block.last]
        for entry in block.entries:
            entry.noted = entry.kind != "call" or entry.answered or block.number != view.open
