"""Seeded histories. A hostile one holds everything that real logs and careless publishers are known to do."""

import base64
import random

from keepline.pipeline.record.loaded_line import LoadedLine
from support import messages
from support.format_kit import picture
from support.messages import FORMATS

_PHRASES = (
    "the build failed because a test reads config from src/app/settings.py and ORDER_ID_4821 was missing "
    'https://example.com/docs/page Error: retry 数据库 连接 失败 ありがとう 안녕 naïve 🙂 <|endoftext|> \\n {"a":1}'
)
_WORDS = _PHRASES.split()
_FILES = ["src/app.py", "src/db.py", "README.md", "AGENTS.md", "skills/deploy/SKILL.md", "out.log"]
_ODD_TEXTS = ["", " ", "\n\n", "\x00", "\ud83d", "ok", "ok", "[keepline: nothing]"]
_ODD_IDS = ["call_0", "call_0", "functions.read:0", "x" * 90, "keepline_index", "keepline_q3", "调用"]
_SAID = [
    "no, do c",
    "yes",
    "Never touch the migrations folder.",
    "不要改公共 API",
    "<system-reminder>Be brief.</system-reminder>",
]


def hostile(seed, turns=40, edits=True):
    return _History(seed, edits).hostile(turns)


def orderly(seed, format, turns=12):
    """A history that its provider accepts as it is."""
    return _History(seed, False).orderly(format, turns)


class _History:
    def __init__(self, seed, edits):
        self.random = random.Random(seed)
        self.events = []
        self.edits = edits
        self.unanswered = []
        self.format = self.random.choice(FORMATS)

    def chance(self, share):
        return self.random.random() < share

    def words(self, most):
        words = self.random.choices(_WORDS, k=self.random.randint(1, most))
        return " ".join(word + "\n" * self.chance(0.1) for word in words)

    def text(self, usual):
        if self.chance(0.06):
            return self.random.choice(_ODD_TEXTS)
        if self.chance(0.04):
            size = self.random.randint(2000, 12_000)
            dense = base64.b64encode(self.random.randbytes(size // 2)).decode()
            return self.random.choice([self.words(size // 3), "=" * size, dense, "漢" * (size // 3)])
        return self.words(usual)

    def image(self):
        return picture(*self.random.choice([(16, 16), (300, 200), (1100, 900)])) if self.chance(0.08) else None

    def call(self, id):
        path = self.random.choice(_FILES)
        choices = [
            ("Read", {"file_path": path}),
            ("Read", {"file_path": path}),
            ("Write", {"file_path": path, "content": self.text(40)}),
            ("Bash", {"command": self.random.choice([f"cat {path}", "pytest -x", "git push", "ls"])}),
            ("TodoWrite", {"todos": [{"content": self.words(8), "status": "pending"}]}),
            ("Skill", {"skill": self.random.choice(["deploy", "review"])}),
            ("keepline_expand", {"ref": "2"}),
            ("book.flight", {"to": self.words(2)}),
        ]
        return (id, *self.random.choice(choices))

    def orderly(self, format, turns):
        self.events += messages.system(self.words(20), format) + messages.user(self.words(20), format)
        for turn in range(turns):
            calls = [(f"call_{turn}_{n}", "Read", {"file_path": "a.py"}) for n in range(self.random.randint(0, 3))]
            thinking = self.words(10) if self.chance(0.3) else None
            self.events += messages.assistant(self.words(20), calls, format, thinking)
            if calls:
                self.events += messages.results([(call[0], self.words(80)) for call in calls], format, self.image())
            else:
                self.events += messages.user(self.words(20), format, self.image())
        return self.events

    def hostile(self, turns):
        if self.chance(0.8):
            self.events += messages.system(self.words(40), self.format)
        if self.chance(0.3):
            self.events += messages.with_headers(messages.system("It is Monday.", self.format), key="date")
        switches = self.random.choice([0, 0.15])
        moves = {self.turn: 12, self.person: 4, self.host: 1.5, self.stray_result: 1, self.steer: 2.5, self.junk: 0.3}
        moves |= {self.lists: 1, self.load: 0.7, self.delivery: 0.5}
        for move in self.random.choices(list(moves), list(moves.values()), k=turns):
            if self.chance(switches):
                self.format = self.random.choice(FORMATS)
            move()
        return self.events

    def turn(self):
        count = self.random.choices([0, 1, 2, 4, 14], [4, 12, 3, 1, 0.3])[0]
        ids = [self.random.choice(_ODD_IDS) if self.chance(0.2) else f"c{len(self.events)}_{n}" for n in range(count)]
        text = self.text(25) if not ids or self.chance(0.5) else ""
        thinking = self.words(60) if self.chance(0.25) else None
        self.events += messages.assistant(text, [*map(self.call, ids)], self.format, thinking)
        if self.chance(0.08):
            self.random.choice([self.host, self.person, self.steer, self.lists, self.delivery])()
        self.random.shuffle(ids)
        while ids and self.chance(0.1):
            self.unanswered.append(ids.pop())
        while ids:
            cut = self.random.randint(1, len(ids))
            answers, ids = [(id, self.text(200)) for id in ids[:cut]], ids[cut:]
            then = self.words(10) if self.chance(0.07) else ""
            self.events += messages.results(answers, self.format, self.image(), then)

    def person(self):
        text = self.random.choice(_SAID) if self.chance(0.4) else self.text(50)
        self.events += messages.user(text, self.format, self.image())

    def host(self):
        speaker, text = self.random.choice([messages.system, messages.user]), self.text(30)
        # System text may end up in the opening, which has to fit.
        events = speaker(text[:300] if speaker is messages.system else text, self.format)
        headers = [{}, {"key": "date"}, {"key": "cwd"}, {"half_life": "session"}, {"origin": "agent"}]
        self.events += messages.with_headers(events, **self.random.choice(headers))

    def stray_result(self):
        id = self.unanswered.pop() if self.unanswered and self.chance(0.7) else "nobody_called"
        self.events += messages.results([(id, self.text(100))], self.format, self.image())

    def steer(self):
        head = max(len(self.events), 1)
        position = self.random.randint(self.random.choice([1, max(head - 5, 1)]), head)
        ref, span = str(position), f"{position}-{min(position + 3, head)}"
        one = ref + ".1" * self.chance(0.2)
        tools = [messages.tool(name) for name in self.random.sample(["Read", "Write", "Bash", "book.flight"], 2)]
        choices = [
            messages.directive("tools", tools),
            messages.directive("task"),
            messages.directive("pin", ref=one),
            messages.directive("pin", ref=one),
            messages.directive("unpin", ref=one),
            messages.directive("summary", ref=span, text="Looked at " + self.words(20)),
            messages.directive("score", ref=span, score=self.random.random()),
        ]
        if self.edits:
            choices += [
                messages.directive("retract", ref=self.random.choice([one, span])),
                messages.directive("rewind", ref=str(max(position, head - 8))),
                messages.directive("drop", ref=self.random.choice([ref, span])),
                # Any message in the place of any other, whatever their roles.
                *(
                    [(body, headers | {"Keepline-Replaces": ref})]
                    for body, headers in self.random.choices(self.events or messages.user("ok"), k=2)
                ),
            ]
        self.events += self.random.choice(choices)

    def lists(self):
        numbers = range(self.random.choice([0, 3, 40]))
        lists = {
            "tools": [messages.tool(f"tool_{n}", self.words(20)) for n in numbers],
            "skills": [{"name": f"skill-{n}", "description": self.words(12), "body": self.words(80)} for n in numbers],
            "memory": [{"text": self.words(15), "always": n == 0} for n in numbers],
        }
        self.events += messages.directive(*self.random.choice(list(lists.items())))

    def load(self):
        names = [f"tool_{n}" for n in self.random.sample(range(40), 2)]
        call = (f"c{len(self.events)}", "keepline_load_tools", {"names": names})
        self.events += messages.step(*call, str(LoadedLine(names, 0)), self.format)

    def delivery(self):
        sender = {"agent": "scout", "session": "s", "ref": "4"}
        self.events += messages.directive("share", {"from": sender, "text": self.text(100)})

    def junk(self):
        self.events.append((self.random.choice([b'{"role": "us', b'{"role": "wizard", "content": "hi"}', b"\xff"]), {}))
