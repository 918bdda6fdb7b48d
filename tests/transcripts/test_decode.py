import gzip
import json

import pytest

from keepline.pipeline.transcripts import decode
from keepline.pipeline.transcripts.decode import decode_text, read_records
from keepline.schemas.errors import KeeplineError

VALUES = [{"text": "Größe 不要 😀"}, {"text": "one\u2028line\u0085still", "ok": False, "n": -1.5e10}]
LINES = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def values(data):
    return [record.value for record in read_records(data)[0]]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_unicode_form_reads_like_the_clean_file(encoding, mark, ending):
    data = (mark + LINES.replace("\n", ending)).encode(encoding)
    assert decode_text(data) == LINES
    assert read_records(data) == (list(enumerate(VALUES, 1)), [])


def test_blank_lines_and_the_marks_of_joined_files_are_passed_over_but_counted():
    records, _ = read_records('\n{"a":1}\n  \n\ufeff{"a":2}\n\n'.encode())
    assert records == [(2, {"a": 1}), (4, {"a": 2})]


def test_indented_documents_in_a_row():
    records, _ = read_records(b'{\n "a": 1\n}\n{\n "a": 2\n}\n')
    assert records == [(1, {"a": 1}), (4, {"a": 2})]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("escaped", [False, True])
def test_a_last_line_cut_at_any_byte_is_left_out_with_a_note(encoding, escaped):
    whole = LINES.encode(encoding)
    last = json.dumps(VALUES, ensure_ascii=escaped).encode(encoding)
    for cut in range(len("[".encode(encoding)), len(last)):
        records, notes = read_records(whole + last[:cut])
        assert [record.value for record in records] == VALUES
        assert notes == ["line 3 is cut short and was left out; import again once it is complete"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a":1}\n{"a":\n{"a":3}\n', "line 2, column 6: malformed JSON"),
        (b'{"a":\n{"a":2}\n{"a":3}\n', "line 1, column 6: malformed JSON"),
        (b'{"a":1}\n{"a":2,}', "line 2, column"),
        (b'{"a":1}\nnot json', "line 2, column 1"),
        (b'[\n{"a":1},\n{"a" 2}\n]', "line 3, column 6"),
        (b"{}\n" + b"[" * 200 + b"]" * 200, "line 2: JSON is nested deeper"),
        (b"[" * 100_000, "line 1: JSON is nested deeper"),
        ('{"a":"é"}\n'.encode() + b'{"a":"\xe9"}\n', "line 2: byte 0xE9 is not valid UTF-8"),
        (gzip.compress(b"{}"), "gzip file"),
    ],
    ids=range(9),
)
def test_bad_input_names_the_line_and_the_cause(data, cause):
    with pytest.raises(KeeplineError, match=cause) as raised:
        read_records(data)
    assert raised.value.code == "bad_request"


def test_lone_surrogates_and_nul_are_text():
    assert values(b'{"a":"\\ud800\\u0000"}') == [{"a": "\ud800\0"}]


@pytest.mark.parametrize(
    ("text", "code_page"),
    [
        ("café – it’s €5", "cp1252"),
        ("Größe für Bücher", "cp1252"),
        ("señor, ¿qué tal?", "cp1252"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Привет, как дела", "cp1251"),
        ("不要改公共 API，请先运行测试。", "gbk"),
        ("請先執行測試，不要修改。", "big5"),
        ("テストを実行してください", "cp932"),
    ],
)
def test_a_code_page_with_one_sensible_reading_is_read_and_named(text, code_page):
    assert read_records(f'["{text}"]'.encode(code_page)) == (
        [(1, [text])],
        [f"the file is not UTF-8; it was read as {code_page}"],
    )


@pytest.mark.parametrize(
    ("text", "code_page"),
    [("dzień", "cp1250"), ("Größe café", "cp437"), ("שלום עולם", "cp1255"), ("Привет как дела", "koi8_r")],
)
def test_an_ambiguous_or_unknown_code_page_is_refused(text, code_page):
    with pytest.raises(KeeplineError, match="save the file as UTF-8"):
        decode_text(f'["{text}"]'.encode(code_page))


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(decode, "MAX_FILE_BYTES", 4)
    assert decode_text(b"1234") == "1234"
    with pytest.raises(KeeplineError, match=r"too_large: .* limit of 4 bytes"):
        decode_text(b"12345")
