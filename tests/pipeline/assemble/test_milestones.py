import pytest

from keepline.pipeline.assemble.fold import step
from keepline.pipeline.assemble.state import milestones
from support.messages import busy_steps, directive, session_of, user


@pytest.mark.parametrize("edit", [[], directive("rewind", ref="31"), directive("retract", ref="10-25")])
def test_old_prompts_are_the_same_bytes_after_a_timeline_and_take_few_steps(monkeypatch, edit):
    monkeypatch.setattr(milestones, "_EVERY_EVENTS", 10)
    events = user("Do the work, please.") + busy_steps(25) + edit + busy_steps(25, name="again")
    drawn, fresh = session_of(events), session_of(events)
    places = [str(position) for position in range(99, 0, -11)]
    expected = [fresh.ask("assemble", budget=4000, at=at) for at in places]
    drawn.ask("timeline", budget=4000)
    steps, real = [], step.step
    monkeypatch.setattr(step, "step", lambda *arguments: (steps.append(1), real(*arguments)))
    assert drawn.ask("assemble", budget=4000, at=places[0]) == expected[0]
    assert len(steps) == 9
    assert [drawn.ask("assemble", budget=4000, at=at) for at in places] == expected
