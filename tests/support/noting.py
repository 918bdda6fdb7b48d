"""Calls and results as the record takes them in, with no budget in the way."""

from itertools import count

from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.work_lines import work_lists
from keepline.pipeline.session.branch import Branch
from support.labelling import call_message


class Noted:
    def __init__(self, rules=None):
        self.session, self.notes, self._ids = LocalSession(rules=load_rules(rules)), Notes(), count()

    def add(self, message, **headers):
        item = self.session.add(message, {f"Keepline-{name.title()}": value for name, value in headers.items()})
        self.notes.note(item, Branch(self.session.memory, item.position))
        return item.position

    def ask(self, *calls):
        """One assistant turn. Each call is a tool and its arguments. Gives the calls' ids."""
        named = [(f"c{next(self._ids)}", *call) for call in calls]
        self.add(call_message(*named))
        return [id for id, *_ in named]

    def answer(self, id, text, **headers):
        self.add({"role": "tool", "tool_call_id": id, "content": text}, **headers)

    def call(self, tool, arguments, text="", **headers):
        self.answer(*self.ask((tool, arguments)), text, **headers)
        return self

    def sh(self, script, text="", tool="Bash", **headers):
        return self.call(tool, {"command": script}, text, **headers)

    def say(self, text):
        self.add({"role": "user", "content": text})
        return self

    @property
    def lists(self):
        return {name: one.lines for name, one in work_lists(self.notes).items()}

    def passages(self):
        """Each as its path, its first line's number if that is exact, its lines, and whether it is in doubt."""
        files = self.notes.open_files
        return [
            (
                file.path,
                stretch.first if stretch.is_number_exact else 0,
                stretch.lines(),
                min(run.positions[0] for run in stretch.runs) < max(file.doubted, files.doubted),
            )
            for file in files.files
            for stretch in file.stretches
        ]
