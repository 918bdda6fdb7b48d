"""The classifier against 300 model-labelled calls of the corpus. docs/labels.md gives the method."""

import csv
import random
from pathlib import Path

import pytest

from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.join import result_labels
from keepline.pipeline.classify.rules import load_rules
from support.corpus import needs_corpus
from support.labelled_calls import answered_calls

pytestmark = needs_corpus


def labels_of(located):
    return classify(located.event.headers, located.event.body, load_rules()).parts[located.index].own


@pytest.fixture(scope="module")
def calls():
    return answered_calls()


@pytest.fixture(scope="module")
def judged(calls):
    with Path(__file__).with_name("model_labelled_calls.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 300
    return [(row, result_labels(labels_of(calls[row["key"]][1]), labels_of(calls[row["key"]][0]))) for row in rows]


def test_the_sample_is_the_seeded_draw(calls, judged):
    assert {row["key"] for row, _ in judged} == set(random.Random(3).sample(sorted(calls), 300))


def test_every_call_that_changes_state_is_effectful(judged):
    assert {labels.idempotency for row, labels in judged if row["idempotency"] == "effectful"} == {"effectful"}


def test_no_error_is_repeatable(judged):
    assert {labels.idempotency for row, labels in judged if row["outcome"] == "error"} == {"volatile", "effectful"}


def test_nine_in_ten_agree_on_both_labels(judged):
    agreed = [
        (row["idempotency"], row["outcome"] == "error") == (labels.idempotency, labels.error) for row, labels in judged
    ]
    assert sum(agreed) >= 0.9 * len(judged)
