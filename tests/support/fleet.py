"""Agents that work as real ones do: they assemble before each turn, and report usage."""

import json
import tarfile
from pathlib import Path

from support.messages import assistant, prose, results

RELEASED = Path(__file__).parents[1] / "pipeline/store/fixtures/0.1.0.tar.gz"


def billed(context):
    """The provider's count of a prompt."""
    return len(json.dumps(context.request)) // 4


def work(session, steps, budget=4000, model="gpt-4o", cached=0.5, text="file"):
    """Returns each step's prompt."""
    session.publish({"role": "user", "content": f"Read every {text}."})
    contexts = []
    for number in range(1, steps + 1):
        contexts.append(context := session.assemble(budget, model=model))
        usage = {
            "prompt_tokens": billed(context),
            "completion_tokens": 20,
            "cached_tokens": int(billed(context) * cached),
        }
        call = (f"call{number}", "read_file", {"path": f"{text}{number}.py"})
        for body, _ in assistant(f"Reading {text} {number}.", [call], session.format):
            session.publish(body, usage=usage)
        for body, _ in results([(call[0], prose(f"{text}{number}", 400))], session.format):
            session.publish(body)
    return contexts


def unpack_released(folder):
    """A data folder that keepline 0.1.0 wrote. Its agent is `keeper`."""
    with tarfile.open(RELEASED) as opened:
        opened.extraction_filter = getattr(tarfile, "data_filter", None)
        opened.extractall(folder)
    return folder
