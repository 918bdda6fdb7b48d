import pytest

from support import histories
from support.family_rules import FAMILIES
from support.messages import assistant, extend, results, session_of, system, user
from support.outside_validators import TEMPLATES, check, needs_validators

pytestmark = needs_validators
MODELS = {family: model for model, family in FAMILIES.items() if family in TEMPLATES}


@pytest.mark.parametrize(("seed", "family"), [*enumerate(MODELS, 200)])
def test_a_hostile_history_passes_its_familys_validators(seed, family):
    session = session_of()
    for number, event in enumerate(histories.hostile(seed, turns=30)):
        extend(session, [event])
        if number % 4 == 0:
            check(family, session.ask("assemble", budget=4500, model=MODELS[family])["request"])


@pytest.mark.parametrize("family", ["qwen", "llama-3", "gemma-2", "gemma-3", "mistral"])
def test_the_validators_refuse_the_same_history_as_it_is_written_for_openai(family):
    turn = assistant("", [("call_a", "look", {}), ("call_b", "look", {})]) + results([("call_a", "1"), ("call_b", "2")])
    session = session_of(system("You help."), user("Look."), turn, system("Be brief."), user("Go on."))
    check(family, session.ask("assemble", budget=4500, model=MODELS[family])["request"])
    with pytest.raises(Exception, match=r"[Ss]ystem|single tool-calls|must alternate"):
        check(family, session.ask("assemble", budget=4500, model="gpt-4o")["request"])
