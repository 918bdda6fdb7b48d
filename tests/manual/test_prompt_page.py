"""docs/prompt.md shows the prompt that keepline really builds for this session."""

import json
import re

from support.corpus import ROOT
from support.messages import assistant, session_of, step, system, user
from support.prompts import as_text, assemble, entries

FINES = """\
from datetime import date

DAILY_FINE = 0.20


def fine(due: date, returned: date) -> float:
    days = (returned - due).days
    return days * DAILY_FINE
"""
FIXED = """\
Fixed. An early return gave a negative number of days, so `fine` paid the reader. It now counts no fewer than 0 days. \
I added no test for it, because tests/test_fines.py already had one that was failing. All 31 tests pass, and the \
change is committed and pushed to the branch early-returns. Loans credited by mistake are not corrected yet."""


def noise(name, lines):
    return "\n".join(f"{name} {n}: nothing here needs to stay in view" for n in range(lines))


def library_session():
    calls = iter(range(100))

    def call(tool, result, **arguments):
        return step(f"call_{next(calls)}", tool, arguments, result)

    return session_of(
        system("You maintain the software of a town library."),
        user("Readers who bring a book back early get a negative fine. Fix it. Never push to main."),
        call("read_file", FINES, path="loans/fines.py"),
        call(
            "edit",
            "ok",
            path="loans/fines.py",
            old_string="(returned - due).days",
            new_string="max((returned - due).days, 0)",
        ),
        call("bash", noise("test", 60) + "\n31 passed in 0.8s", command="pytest"),
        call(
            "bash",
            "[early-returns 7c1d2e9] Never pay a fine out",
            command="git commit -am 'Never pay a fine out' && git push origin early-returns",
        ),
        assistant(FIXED),
        user("why is the catalogue page slow"),
        call("grep", noise("hit", 60) + "\nweb/catalogue_view.py: load_all_titles()", pattern="catalogue"),
        user("Leave that. Cap the fine at the price of the book."),
        call(
            "get_book",
            json.dumps({"title": "The Salt Path", "id": "bk_20931", "price": 12.5, "shelf": "B4", "on_loan": True}),
            isbn="9781405937184",
        ),
        call(
            "bash",
            "Exit code 1\nERROR: No matching distribution found for moneyed-next",
            command="pip install moneyed-next",
        ),
        call(
            "edit",
            "ok",
            path="loans/fines.py",
            old_string="    return days * DAILY_FINE",
            new_string="    return min(days * DAILY_FINE, price)",
        ),
        call(
            "bash",
            noise("test", 60) + "\nFAILED tests/test_fines.py::test_late - NameError: price\n1 failed, 30 passed",
            command="pytest",
        ),
        call("grep", noise("use", 70), pattern="fine("),
        call("grep", "loans/desk.py:40: owed = fine(loan.due, today)", pattern="= fine("),
        call("grep", "loans/book.py:12: price: float", pattern="price"),
    )


def test_the_page_shows_the_whole_prompt_as_it_is_built():
    built = "\n".join(map(as_text, entries(assemble(library_session(), 3000)["request"])))
    page = (ROOT / "docs" / "prompt.md").read_text(encoding="utf-8")
    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    # The page leaves out the middle of one long result, and marks the place.
    pattern = ".*".join(re.escape("".join(piece.split())) for piece in shown.split("⋮"))
    assert re.fullmatch(pattern, "".join(built.split())), built
