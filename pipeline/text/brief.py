"""Short, safe stand-ins for text of any size."""

from hashlib import blake2b


def one_line(text: str, limit: int) -> str:
    """The start of `text` on one line, without control characters or lone surrogates."""
    window = text[: limit * 4]
    line = " ".join(window.split())
    cut = len(line) > limit or len(window) < len(text)
    if cut:
        line = line[: limit - 1]
    if not line.isprintable():
        line = "".join(char if char.isprintable() else "\ufffd" for char in line)
    return line + "…" if cut else line


def digest(*texts: str) -> int:
    """A 63-bit hash of the texts, in order."""
    state = blake2b(digest_size=8)
    for text in texts:
        state.update(b"%d:" % len(text))
        state.update(text.encode(errors="surrogatepass"))
    return int.from_bytes(state.digest()) >> 1


def bounded_key(text: str, limit: int = 200) -> str:
    """`text` itself if it is printable and at most `limit` bytes; otherwise a hash that stands for it."""
    if len(text) <= limit and text.isprintable() and len(text.encode()) <= limit:
        return text
    return f"#{digest(text):x}"
