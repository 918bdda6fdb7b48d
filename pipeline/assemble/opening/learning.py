"""Learns a session's habits from its events. `formats/habits.py` says what they are for."""

from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.schemas.records import Item


def learn_habits(view: View, frame: Frame, item: Item) -> None:
    state, reading = view.startup, item.reading
    habits, kinds = state.habits, {part.kind for part in reading.parts}
    if reading.kind == "tools" or (reading.role in ("system", "user") and "result" not in kinds):
        # Hosts mark their tools, their system text and their first request, so results need not be read for it.
        if frame.format != "openai-responses" and (reading.kind == "tools" or reading.format == frame.format):
            habits = habits.with_cache_marks(frame.log.payload(item))
    elif reading.role == "assistant" and reading.format == frame.format and frame.profile.copies_habits:
        calls = [part for part in reading.parts if part.kind == "call"]
        habits = habits.with_call_id(calls[0].call_id) if calls else habits
        if ("thinking" in kinds and not habits.reasoning_field) or (
            frame.format == "openai-chat" and calls and calls[0].size.native and not habits.thought_signatures
        ):
            habits = habits.with_turn(frame.message(item))
    if habits != state.habits:
        state.habits = habits
        state.version += 1
