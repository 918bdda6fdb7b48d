"""The few words that writers add to a prompt, and their warnings. Pricing counts the former."""

LEAD_IN = "[Start of the conversation.]"
CARRY_ON = "[Continue.]"
NO_OUTPUT = "(no output)"
SYSTEM_OPEN = "<system-message>\n"
SYSTEM_CLOSE = "\n</system-message>"
ERROR_MARK = "[error] "


def moved_output(call_id: str) -> str:
    return f"[Output of tool call {call_id}, not from the user:]"


def media_left_out(kind: str) -> str:
    return f"[{kind} left out: this provider cannot take it here]"


def not_carried(what: str, source: str | None, target: str) -> str:
    return f"{what} of {source or 'another format'} cannot be carried to {target}; left out"
