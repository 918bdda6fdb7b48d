"""The one place where a file's bytes become text."""

import json

from keepline.schemas.errors import bad_request, quoted


def decode_text(
    data: bytes, encoding: str | None = None, *, remedy: str = "save the file as UTF-8", may_be_cut: bool = False
) -> str:
    """The text, with LF line endings and no byte order mark. Without `encoding` it must be UTF-8, -16 or -32.

    `may_be_cut` is for a file that is still being written, whose last character may be incomplete.
    Raises `bad_request` with the line that cannot be decoded, followed by `remedy`.
    """
    encoding = encoding or json.detect_encoding(data)
    try:
        return _tidied(data.decode(encoding, "surrogatepass"))
    except UnicodeDecodeError as error:
        readable = _tidied(error.object[: error.start].decode(encoding, "replace"))
        if may_be_cut and error.end == len(error.object):
            return readable
        line, byte, name = readable.count("\n") + 1, error.object[error.start], encoding.upper().removesuffix("-SIG")
        raise bad_request(f"line {line}: byte 0x{byte:02X} is not valid {name}; {remedy}") from None
    except (LookupError, ValueError):
        raise bad_request(f"{quoted(encoding)} is not a text encoding such as utf-8, cp1252 or gbk") from None


def _tidied(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
