import pytest

from support.messages import FORMATS, assistant, busy_steps, directive, extend, prose, session_of, system, user
from support.prompts import assemble, cached_sequence, entries, evictions, text_in
from support.startup_kit import callable_tools, extends, listed, load, many_facts, many_skills

RULE = {"text": "Never deploy on a Friday.", "always": True}
CAT = "The user's cat is called Miso and is allergic to chicken."


def start(kind, published, request="Tidy up the accounts, please."):
    return session_of(listed(kind, published), system("Be brief."), user(request))


def shown(session, budget=16_000, format="openai-chat"):
    return text_in(assemble(session, budget, format)["request"])


def opening(session, budget=16_000):
    return text_in([each for each in entries(assemble(session, budget)["request"]) if each["role"] == "system"])


def test_the_skill_catalogue_shrinks_with_the_budget_and_never_holds_a_body():
    skills = many_skills()
    session = start("skills", skills)
    whole, short, names = (shown(session, budget) for budget in (128_000, 20_000, 8000))
    assert all(skill["description"].strip() in whole for skill in skills)
    assert "How to create a ticket properly.\n" in short
    assert "house rules" not in short
    assert all(skill["name"] in names for skill in skills)
    assert "properly" not in names
    assert "-body line" not in whole + short + names


@pytest.mark.parametrize("format", FORMATS)
def test_a_loaded_skill_stays_whole_until_its_task_ends(format):
    skills = many_skills()
    session = start("skills", skills)
    before = assemble(session, 8000, format)["request"]
    assert load(session, format, names=[skills[3]["name"]])["skills"] == [skills[3]["name"]]
    assert extends(cached_sequence(assemble(session, 8000, format)["request"]), cached_sequence(before))
    extend(session, busy_steps(60, format=format))
    assert skills[3]["body"] in shown(session, 8000, format)
    extend(session, directive("task"), busy_steps(60, format=format, name="next"))
    assert skills[3]["body"] not in shown(session, 8000, format)


def test_a_query_loads_the_best_skill_and_offers_the_others():
    reply = start("skills", many_skills()).ask("load", query="deleting a parcel")
    assert reply["skills"] == ["delete-parcel-guide"]
    assert reply["text"].count("A skill to load by name") == 4


def test_a_pinned_skill_is_there_from_the_start_and_needs_no_load_tool():
    request = assemble(start("skills", [{"name": "tone", "body": "Write plainly.", "pinned": True}]), 8000)["request"]
    assert "Write plainly." in text_in(request)
    assert "keepline_load_tools" not in callable_tools(request)


def test_a_memory_within_its_share_is_shown_whole():
    assert f"- {CAT}\n- {RULE['text']}" in opening(start("memory", [CAT, RULE]))


@pytest.mark.parametrize("format", FORMATS)
def test_facts_are_recalled_by_relevance_without_changing_the_prefix(format):
    session = start("memory", [*many_facts(), CAT, RULE])
    before = assemble(session, 16_000, format)["request"]
    assert RULE["text"] in text_in(before)
    assert "Miso" not in text_in(before)
    assert "locker" not in text_in(before)
    extend(session, assistant("Done."), user("Which foods are safe for the user's cats?"))
    after = assemble(session, 16_000, format)["request"]
    assert extends(cached_sequence(after), cached_sequence(before))
    assert CAT in text_in(entries(after)[-1])
    assert "locker" not in text_in(after)
    extend(session, assistant("Fish."), user("And is my cat allergic to anything else?"))
    assert shown(session, format=format).count(CAT) == 1


def test_the_facts_for_the_request_in_hand_come_back_after_an_eviction():
    session = start("memory", [*many_facts(), CAT, RULE], "Order a month of food for my cat.")
    extend(session, busy_steps(100))
    assert evictions(session, budget=8000) > 3
    assert shown(session, 8000).count(CAT) == 1
    assert RULE["text"] in opening(session, 8000)


def test_tool_output_recalls_nothing():
    session = extend(start("memory", [*many_facts(), CAT]), busy_steps(1, name="cat allergic chicken"))
    assert "Miso" not in shown(session)


def test_facts_in_chinese_are_recalled():
    session = start("memory", [*many_facts(), "用户对花生过敏。", "项目部署在上海。"], "帮我订一份没有花生的午餐")
    assert "花生过敏" in shown(session)
    assert "上海" not in shown(session)


def test_a_fact_that_is_not_shown_is_searchable():
    (hit,) = start("memory", many_facts()).ask("search", query="zq217x")["hits"]
    assert "locker number 217" in hit["snippet"]


def test_each_fact_is_a_hit_of_its_own_and_one_that_was_withdrawn_says_so():
    session = extend(start("memory", ["Office: Oslo.", "Office dog: Rex."]), listed("memory", ["Office dog: Rex."]))
    snippets = [hit["snippet"] for hit in session.ask("search", query="office")["hits"]]
    assert snippets == ["Office dog: Rex.", "Office: Oslo. [no longer in memory]"]


def test_a_changed_memory_is_told_at_the_end_and_moves_to_the_opening_at_an_eviction():
    session = extend(start("memory", [RULE, "The office is in Oslo."]), busy_steps(2))
    before = assemble(session, 16_000)["request"]
    extend(session, listed("memory", [RULE, {"text": "The office is in Bergen.", "always": True}]))
    after = assemble(session, 16_000)["request"]
    assert extends(cached_sequence(after), cached_sequence(before))
    assert "No longer holds: The office is in Oslo.\n- The office is in Bergen." in after["messages"][-1]["content"]
    extend(session, busy_steps(60, name="more"))
    assert "Bergen" in opening(session)
    assert "Oslo" not in opening(session)


def test_changed_skills_are_told_at_the_end_and_can_be_loaded_at_once():
    first, second, third = many_skills(3)
    session = extend(start("skills", [first, second]), busy_steps(2))
    before = assemble(session, 16_000)["request"]
    extend(session, listed("skills", [second, third]))
    after = assemble(session, 16_000)["request"]
    assert extends(cached_sequence(after), cached_sequence(before))
    assert f"No longer available: {first['name']}" in after["messages"][-1]["content"]
    assert third["name"] in after["messages"][-1]["content"]
    assert third["body"] in session.ask("load", names=[third["name"]])["text"]


def test_the_first_skills_in_mid_session_bring_the_load_tool():
    session = session_of(user("Hello there."), assistant("Hello."), listed("skills", many_skills(2)), user("Go on."))
    assert "keepline_load_tools" in callable_tools(assemble(session, 16_000)["request"])


def test_always_on_facts_pass_their_share_and_give_way_only_to_the_budget():
    facts = [{"text": text, "always": True} for text in many_facts(200)]
    session = start("memory", facts)
    assert all(fact["text"] in opening(session, 8000) for fact in facts)
    reply = assemble(session, 2000)
    assert facts[0]["text"] in text_in(reply["request"])
    assert "always-on facts do not fit" in reply["warnings"][0]


def test_a_pinned_skill_larger_than_the_budget_gives_way_with_a_warning():
    reply = assemble(start("skills", [{"name": "big", "body": prose("big", 9000), "pinned": True}]), 4000)
    assert reply["warnings"] == ["pinned skills do not fit the budget, and are left out: 1 of them"]
