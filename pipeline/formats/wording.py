"""The few words that writers add to a prompt, which `pricing.py` leaves room for, and the writers' warnings."""

LEAD_IN = "[Start of the conversation.]"
CARRY_ON = "[Continue.]"
RESULTS_SEEN = "[Results received.]"
NO_OUTPUT = "(no output)"
SYSTEM_OPEN = "<system-message>\n"
SYSTEM_CLOSE = "\n</system-message>"
ERROR_MARK = "[error] "
# Some providers require reasoning in every turn. This is the shortest that they accept, for a turn that had none.
NO_REASONING = " "
ARGUMENTS_WRAPPED = "call arguments that are not a JSON object are sent inside one"


def spoken_by(speaker: str) -> str:
    return f"[{speaker}] "


def call_as_text(call_id: str, name: str, arguments: str) -> str:
    return f"[Tool call {call_id}: {name} {arguments}]"


def moved_output(call_id: str) -> str:
    return f"[Output of tool call {call_id}, not from the user:]"


def media_left_out(kind: str) -> str:
    return f"[{kind} left out: this provider cannot take it here]"


def not_carried(what: str, source: str | None, target: str) -> str:
    return f"{what} of {source or 'another format'} cannot be carried to {target}; left out"
