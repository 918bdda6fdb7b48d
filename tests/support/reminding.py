"""Sessions in which something has left the prompt and is then wanted again."""

from support.messages import assistant, prose, step, user, with_headers
from support.prompts import entries, text_in

HEADING = "[keepline: a reminder"


def source(module, functions=40):
    """A file in which each function has names of its own."""
    return "".join(
        f"def {module}_task_{n}(order):\n"
        + "".join(f"    order.total += {module}_rate_{n} * {line} * order.weight\n" for line in range(9))
        + "    return order\n\n"
        for n in range(functions)
    )


def read(id, module, format="openai-chat", functions=40):
    return step(id, "Read", {"file_path": f"/app/{module}.py"}, source(module, functions), format)


def edit(id, module, old, new, format="openai-chat"):
    return step(id, "Edit", {"file_path": f"/app/{module}.py", "old_string": old, "new_string": new}, "Edited.", format)


def after_reading(format="openai-chat"):
    """The agent has read `billing.py`, and so much else since that little of it is in a prompt of 12,000 tokens."""
    others = [event for n in range(12) for event in read(f"r{n}", f"other{n}", format, functions=8)]
    return [*user("Make the totals right.", format), *read("first", "billing", format), *others]


def exchange(request, answer, format="openai-chat", day=None):
    events = [*user(request, format), *assistant(answer, format=format)]
    return with_headers(events, time=f"{day}T09:30:00Z") if day else events


def small_talk(count, format="openai-chat", start=0):
    asked = (f"What does chapter {n} of the handbook say?" for n in range(start, start + count))
    return [event for n, text in enumerate(asked) for event in exchange(text, prose(f"c{start + n}", 120), format)]


def reminders_in(reply):
    return [text[text.index(HEADING) :] for text in map(text_in, entries(reply["request"])) if HEADING in text]


def last_reminder(reply):
    """The one at the prompt's end, or nothing."""
    text = text_in(entries(reply["request"])[-1])
    return text[text.index(HEADING) :] if HEADING in text else ""
