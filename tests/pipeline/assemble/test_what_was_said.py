"""A person's facts, decisions and corrections outlast their answered questions."""

from typing import NamedTuple

import pytest

from keepline.pipeline.record import corrections, lasting
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.session.branch import Branch
from support.messages import assistant, directive, extend, prose, session_of, user, with_headers
from support.prompts import assemble, cached_sequence, text_in


class Talk(NamedTuple):
    allergy: str
    fact: str
    decision: str
    rule: str
    move: str
    booking: str
    slip: str
    # It speaks in the first person, and tells nothing.
    question: str


TALKS = {
    "english": Talk(
        "I'm allergic to sesame.", "My son plays the cello.", "Let's go with the blue kayak.",
        "Always deliver to 3 Mill Lane.", "We moved, so it's 70 Quarry Street.",
        "Reserve a cabin for Tuesday.", "Sorry, make that Thursday.",
        "Can I take my bike on route {}? I am curious.",
    ),
    "chinese": Talk(
        "我对芝麻过敏。", "我儿子会拉大提琴。", "就选蓝色的皮划艇。",
        "包裹必须寄到中山路3号。", "我们搬家了，新地址是解放路70号。",
        "订一间周二的船舱。", "不对，是周四。",
        "我可以带我的自行车上{}号线吗？",
    ),
    "spanish": Talk(
        "Soy alérgica al sésamo.", "Mi hijo toca el violonchelo.", "Me quedo con el kayak azul.",
        "Usa siempre la calle Molino 3.", "Nos mudamos a la avenida Cantera 70.",
        "Reserva un camarote para el martes.", "Perdón, quise decir el jueves.",
        "¿Puedo llevar mi bici en la ruta {}?",
    ),
    "portuguese": Talk(
        "Tenho alergia a gergelim.", "Meu filho toca violoncelo.", "Fico com o caiaque azul.",
        "Sempre envie para a rua do Moinho, 3.", "Mudamos para a avenida da Pedreira, 70.",
        "Reserve uma cabine para terça.", "Desculpe, quis dizer quinta.",
        "Posso levar minha bicicleta na rota {}?",
    ),
    "french": Talk(
        "Je suis allergique au sésame.", "Mon fils joue du violoncelle.", "On part sur le kayak bleu.",
        "Livre toujours au 3 rue du Moulin.", "Nous avons déménagé, c'est 70 avenue Carrière.",
        "Réserve une cabine pour mardi.", "Pardon, je voulais dire jeudi.",
        "Puis-je prendre mon vélo sur la ligne {} ?",
    ),
    "german": Talk(
        "Ich habe eine Sesamallergie.", "Mein Sohn spielt Cello.", "Wir nehmen das blaue Kajak.",
        "Schicke Pakete immer an den Mühlenweg 3.", "Wir sind in die Bruchstraße 70 umgezogen.",
        "Reserviere eine Kabine für Dienstag.", "Entschuldigung, ich meinte Donnerstag.",
        "Kann ich mein Rad auf Linie {} mitnehmen?",
    ),
    "russian": Talk(
        "У меня аллергия на кунжут.", "Мой сын играет на виолончели.", "Берём синий каяк.",
        "Всегда отправляй на ул. Мельничная, 3.", "Мы переехали на проспект Мира, 70.",
        "Забронируй каюту на вторник.", "Извини, я имел в виду четверг.",
        "Могу ли я взять мой велосипед на маршрут {}?",
    ),
    "japanese": Talk(
        "ごまアレルギーがあります。", "息子はチェロを弾きます。", "青いカヤックにします。",
        "必ず本町3丁目に送ってください。", "引っ越しました。新しい住所は栄町7丁目です。",
        "火曜日の船室を予約して。", "すみません、木曜日でした。",
        "私の自転車を{}番の航路に持ち込めますか？",
    ),
    "korean": Talk(
        "참깨 알레르기가 있어요.", "아들이 첼로를 켭니다.", "파란 카약으로 할게요.",
        "반드시 세종대로 3 으로 보내세요.", "이사했어요. 새 주소는 테헤란로 70입니다.",
        "화요일 선실을 예약해 주세요.", "죄송해요, 목요일이에요.",
        "제가 제 자전거를 {}번 노선에 실을 수 있나요?",
    ),
}  # fmt: skip
ENGLISH, OPENING = TALKS["english"], "Help me to plan a week by the lakes."
FACT = "I bought map number {} in the spring."
each_talk = pytest.mark.parametrize("talk", TALKS.values(), ids=TALKS)


def told(*texts):
    return [event for text in texts for event in user(text) + assistant("Noted.")]


def chat(question=ENGLISH.question, numbers=range(70)):
    return [event for n in numbers for event in user(question.format(n)) + assistant(prose(f"a{n}", 90))]


def prompt_of(*groups):
    return text_in(assemble(session_of(*groups, user("And what comes next, then?")), 4000)["request"])


def lasting_of(*groups):
    session, structure = session_of(*groups), Structure()
    branch = Branch(session.memory, session.record.head)
    for item in branch.items(1, session.record.head):
        structure.note(item, branch)
    return structure.lasting


def inherited(*groups):
    found = session_of(*groups).ask("state", inherit_at="head")["inherited"]
    return text_in([one["message"]["content"] for one in found])


@each_talk
@pytest.mark.slow
def test_facts_decisions_and_a_late_correction_outlast_answered_questions(talk):
    start = told(OPENING, talk.allergy, talk.fact, talk.decision, talk.rule)
    events = (start, chat(talk.question, range(40)), told(talk.move), chat(talk.question, range(40, 110)))
    text = prompt_of(*events)
    assert all(said in text for said in (talk.allergy, talk.fact, talk.decision, talk.rule, talk.move))
    assert talk.question.format(0) not in text and talk.question.format(41) not in text
    assert talk.question.format(108) in text


@each_talk
def test_a_child_gets_a_rule_with_its_correction_and_no_personal_facts(talk):
    text = inherited(told(talk.rule, talk.allergy, talk.fact), chat(talk.question, range(3)), told(talk.move))
    assert "3" in text and "7" in text and talk.allergy not in text and talk.fact not in text


@each_talk
def test_the_first_request_is_never_shown_without_its_correction(talk):
    facts = chat(FACT)
    assert talk.slip in prompt_of(told(f"{talk.booking} {'-' * 20}", talk.slip), facts)


def test_a_vital_fact_outlasts_other_facts_and_the_newest_questions_do_too():
    text = prompt_of(told(OPENING, ENGLISH.allergy, ENGLISH.fact), chat(FACT), chat(numbers=range(5)))
    assert ENGLISH.allergy in text and ENGLISH.fact not in text and ENGLISH.question.format(0) in text


@pytest.mark.parametrize(
    "message",
    [
        "Can you suggest a lens? By the way, I got a tripod last week.",
        "Which strap suits the camera that I bought in June?",
        "I'm coeliac, so where can I eat?",
    ],
)
def test_a_question_that_also_tells_something_stays_whole(message):
    assert message in prompt_of(told(OPENING, message), chat("I'm looking at route {}. Is it long?"))


def test_a_change_of_course_lasts_though_it_is_linked_to_nothing():
    assert "the train instead" in prompt_of(told(OPENING, ENGLISH.decision, "Take the train instead."), chat())


def test_a_fact_outlasts_questions_that_tell_something_in_passing():
    assert ENGLISH.fact in prompt_of(told(OPENING, ENGLISH.fact), chat("Is route {} open? My map was unclear."))


def test_a_long_message_goes_before_a_short_one_of_its_kind():
    essay = f"My daughter wrote this. {prose('essay', 300)}"
    text = prompt_of(told(OPENING, ENGLISH.fact, essay), chat("I liked walk {}. Is there another one?"))
    assert ENGLISH.fact in text and "essay" not in text


def test_the_correction_of_a_vital_fact_lasts_as_long_as_that_does():
    said = told(OPENING, ENGLISH.allergy), chat(numbers=range(9)), told("The sesame result turned out to be false.")
    assert "turned out to be false" in prompt_of(*said, chat(FACT))


def test_vital_facts_outlast_their_task_unless_the_publisher_says_otherwise():
    brief = with_headers(user("My name is Ada Brook."), half_life="task") + assistant("Noted.")
    text = prompt_of(told(OPENING, ENGLISH.allergy, ENGLISH.fact), brief, directive("task"), chat())
    assert ENGLISH.allergy in text and ENGLISH.fact not in text and "Ada Brook" not in text


@pytest.mark.parametrize("between", [[], directive("task")], ids=["same task", "later task"])
def test_a_pin_is_never_shown_without_its_correction(between):
    said, facts = told(OPENING, ENGLISH.booking, ENGLISH.slip) + directive("pin", ref="3"), chat(FACT)
    assert ENGLISH.slip in prompt_of(said, between, facts)
    assert ENGLISH.slip not in prompt_of(said, directive("unpin", ref="3"), between, facts)


@pytest.mark.parametrize(
    ("rule", "later"),
    [
        ("Always send parcels by rail.", ["Fix the lexer.", "Parcels go by air instead."]),
        ("Always ring 555-0142 first.", ["Fix the lexer.", "555-0199"]),
        ("Always greet Joan first.", ["It's Jean, not the other."]),
        ("Always indent with tabs.", ["Actually, spaces."]),
        ("Always mail the report to ann@example.com.", ["Fix the lexer.", "Use bo@example.org."]),
        ("Always ring +44 20 7946 0001 first.", ["Fix the lexer.", "020 7946 0999"]),
        ("Never spend more than $200.", ["Fix the lexer.", "The cap is now $350."]),
        ("Always start at 9 am.", ["Fix the lexer.", "That changed. Half past, so 9:30."]),
        ("Always deliver to 3 Mill Lane.", ["We moved to 70 Quarry Street.", "Sorry, make that 17."]),
    ],
)
def test_a_rule_keeps_its_correction_however_often_it_is_mentioned(rule, later):
    mentions = [f"Again, is that fine for case {n}: {rule[7:-1]}?" for n in range(20)]
    text = inherited(told(rule, *later, *mentions))
    assert later[-1][-8:] in text and "lexer" not in text


def test_corrections_are_found_through_chains_and_from_afar():
    said = told("I live at 3 Mill Lane.", "My dog is called Rex."), chat(numbers=range(3))
    found = lasting_of(*said, told("We moved to 70 Quarry Street.", "No, it's 17.", "Actually, my dog is called Max."))
    assert [found.corrections_of(position) for position in (1, 3, 9, 11, 13)] == [[11, 13], [15], [], [13], []]


@pytest.mark.parametrize(
    "later",
    [
        "Is the museum open on Friday?",
        "Book a taxi for Friday.",
        "Is 3 Mill Lane far from here?",
        "Now list the sights.",
        "Explain error correction.",
        "We moved the parser to its own file.",
        "Sorry, how long is the trip?",
    ],
)
def test_what_changes_nothing_is_no_correction(later):
    assert lasting_of(told("I live at 3 Mill Lane, and I leave on Monday.", later)).corrections.of == {}


def test_the_record_is_bounded_and_forgets_questions_before_facts(monkeypatch):
    monkeypatch.setattr(lasting, "MAX_MARKS", 64)
    monkeypatch.setattr(corrections, "MAX_REMEMBERED", 16)
    monkeypatch.setattr(corrections, "MAX_CORRECTED", 16)
    slips = told(*(f"No, it's {n} euros." for n in range(40)))
    found = lasting_of(told(OPENING, ENGLISH.allergy), chat(numbers=range(1)), slips, chat(numbers=range(1, 214)))
    assert len(found.marks) <= 65 and (3, 0) in found.marks and (5, 0) not in found.marks
    assert len(found.corrections.told) == len(found.corrections.of) == 16 and 3 in found.corrections.told
    assert max(map(len, found.corrections.of.values())) == corrections.MAX_CORRECTIONS


def test_the_facts_at_the_start_of_the_prompt_keep_their_bytes_while_questions_leave():
    session = session_of(told(OPENING, *(f"My cousin number {n} is a baker." for n in range(5))), chat())
    before = cached_sequence(assemble(session, 4000)["request"])
    after = cached_sequence(assemble(extend(session, chat(numbers=range(70, 140))), 4000)["request"])
    assert after[:14] == before[:14] and "number 4" in after[12] and after[14] != before[14]


@pytest.mark.parametrize(
    "correction", ["Actually, can we do pounds instead?", "Can we switch to pounds?", "Können wir lieber Pfund nehmen?"]
)
def test_a_correction_that_is_put_as_a_question_stays_with_its_rule(correction):
    assert correction in prompt_of(told(OPENING, "Always invoice in dollars.", correction), chat())
