import pytest

from keepline.pipeline.record.loaded_line import LoadedLine, read_loaded_line
from keepline.pipeline.text.ranking import Ranking, terms


@pytest.mark.parametrize("text", ["list_pull_requests", "listing the pull-request", "ＬＩＳＴ Pull Requests"])
def test_spellings_of_the_same_words_give_the_same_terms(text):
    assert terms(text) == ["list", "pull", "request"]


def test_humps_split_a_word_and_keep_it_whole():
    assert terms("GitHub") == ["github", "git", "hub"]
    assert terms("parseHTMLTable")[1:] == ["pars", "html", "tabl"]


def test_other_scripts_give_terms():
    assert terms("查天气API") == ["查", "天", "气", "查天", "天气", "api"]
    assert terms("Погода मौसम") == ["погода", "मौसम"]


def test_a_rare_word_counts_more_than_a_common_one_and_a_name_more_than_a_description():
    documents = [("get", "Get a file."), ("get", "Get a page."), ("forecast", "Weather."), ("weather", "Forecast.")]
    ranking = Ranking(documents, (3, 1))
    assert [number for number, _ in ranking.best("get page", 5)] == [1, 0]
    assert [number for number, _ in ranking.best("weather", 5)] == [3, 2]
    assert ranking.best("the", 5) == Ranking([], (1,)).best("weather", 5) == []


@pytest.mark.parametrize(
    "loaded", [LoadedLine([], 0), LoadedLine(["a-b", "c_d"], 0), LoadedLine([], 2), LoadedLine(["a"], 1)]
)
def test_a_loaded_line_reads_back_even_inside_a_hosts_wrapper(loaded):
    assert read_loaded_line(f'[{{"type": "text", "text": "{loaded}\\n[keepline loaded tools: other]"}}]') == loaded


def test_ascii_text_gives_the_terms_that_it_would_beside_other_scripts():
    text = f"Re-run parseHTML_2 in {'long' * 20}Tail, and {'x' * 40} once: it's FAILING (v1.2)"
    assert terms(f"{text} 天") == [*terms(text), "天"]
