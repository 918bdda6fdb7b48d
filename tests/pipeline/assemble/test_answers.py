import pytest

from keepline.pipeline.assemble.layout.answers import shown_of
from keepline.pipeline.formats.profiles import find_profile

VOCABULARY = find_profile("gpt-4o", "openai-chat")[0].vocabulary


@pytest.mark.parametrize(("between", "mark"), [(".\n- ", "…\n… "), (" ", "… ")], ids=["two sentences", "one"])
def test_the_start_of_one_sentence_is_not_joined_to_the_end_of_another(between, mark):
    answer = "Heron" + " heron" * 300 + between + "duck " * 300 + "pond."
    assert f"heron{mark}duck" in shown_of(answer, 0, True, [], VOCABULARY)
