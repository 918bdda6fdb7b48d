"""The search index on a real stack: its files, and what is left of them."""

import pytest

from keepline.pipeline.queries.search_index import CATALOG_EVENTS
from keepline.pipeline.store.tables import scope_key
from keepline.schemas.subjects import Scope
from support.operating import eventually, keepline, said
from support.remains import holders

pytestmark = pytest.mark.slow


def searched(shared, agents, name, word):
    """A session of more than one piece, and the file of the first."""
    session = agents.session("coder", name)
    session.publish(said(f"The password is {word} today."))
    for number in range(CATALOG_EVENTS + 5):
        session.publish(said(f"Remark {number}."))
    (hit,) = session.search(word).hits
    assert hit.ref == "1" and hit.time_ms > 0
    folder = shared.store / "views" / scope_key(Scope("coder", name)).hex()
    eventually(lambda: list(folder.glob("words-1.*")))
    return session, next(folder.glob("words-1.*"))


@pytest.mark.parametrize("how", ["forget", "erase"])
def test_no_file_keeps_a_word_of_removed_text(shared, agents, name, how):
    # FTS5 leaves out the letters that a word shares with the one before it, and no other word starts so.
    word = f"zq{how}xylophone"
    session, piece = searched(shared, agents, name, word)
    assert holders(piece.parent, word) == [piece.name]

    assert keepline(how, "coder", name, "--url", shared.url, "--yes", input=f"{word}\n").status == 0

    assert holders(shared.data, word) == []
    session.publish(said("Another password."))
    assert session.search(word).hits == []
    assert len(session.search("password").hits) == (2 if how == "erase" else 1)
    assert holders(shared.data, word) == []


def test_a_damaged_or_missing_piece_is_made_again(shared, agents, name):
    session, piece = searched(shared, agents, name, "marzipan")
    before, sound = session.search("password remark 7"), piece.read_bytes()
    middle = len(sound) // 2
    for spoil in (lambda: piece.write_bytes(sound[:middle] + b"spoilt" + sound[middle + 6 :]), piece.unlink):
        shared.stop("assembler")
        spoil()
        shared.start("assembler")
        assert session.search("password remark 7") == before
        eventually(lambda: piece.exists() and b"spoilt" not in piece.read_bytes())
