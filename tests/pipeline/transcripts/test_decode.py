import json

import pytest

from keepline.pipeline.transcripts import records as decode
from keepline.pipeline.transcripts.records import read_records
from keepline.schemas.errors import KeeplineError
from keepline.schemas.textfiles import decode_text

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


@pytest.mark.parametrize("line", [1, 2, 3])
def test_records_with_no_line_break_between_them(line):
    lines = [b'{"a":0}'] * 3
    lines[line - 1] = b'{"b":"}{"}{"c":2} {"d":3}'
    records, _ = read_records(b"\n".join(lines))
    assert [value for at, value in records if at == line] == [{"b": "}{"}, {"c": 2}, {"d": 3}]
    assert len(records) == 5


def test_only_the_second_of_two_records_on_the_last_line_is_cut_short():
    records, notes = read_records(b'{}\n{"a":1}{"b":')
    assert (records, len(notes)) == ([(1, {}), (2, {"a": 1})], 1)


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
        (b"PK\x03\x04", "zip file"),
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
    [("Hayır", "cp1254"), ("café – €5", "cp1252"), ("Привет", "koi8_r"), ("请先运行测试", "gbk"), ("テスト", "cp932")],
)
def test_a_code_page_is_never_guessed_and_is_read_once_named(text, code_page):
    data = f'{{}}\r\n["{text}"]'.encode(code_page)
    with pytest.raises(KeeplineError, match=r"line 2: byte 0x.. is not valid UTF-8; .*--encoding"):
        read_records(data)
    assert read_records(data, code_page) == ([(1, {}), (2, [text])], [])


@pytest.mark.parametrize("name", ["klingon", "hex", "undefined", "a\0"])
def test_a_name_that_is_no_text_encoding_is_refused(name):
    with pytest.raises(KeeplineError, match="is not a text encoding"):
        read_records(b"{}", name)


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(decode, "MAX_FILE_BYTES", 4)
    assert values(b"1234") == [1234]
    with pytest.raises(KeeplineError, match=r"too_large: .* limit of 4 bytes"):
        values(b"12345")
