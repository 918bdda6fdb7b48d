"""One view of one session, kept up with its log."""

from collections import deque

from keepline.pipeline.assemble.fold import step
from keepline.pipeline.assemble.render.prompt import Prompt
from keepline.pipeline.assemble.render.renderer import Renderer
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.session.log import Lineage

_BASE_BYTES = 20_000
_BLOCK_BYTES = 2000
_LINE_BYTES = 140
# Beside a prompt's bytes there are its excerpts, the prompts before it, and the slack in encoders' buffers.
_COPIES = 3
_PROMPTS_REMEMBERED = 4


class Follower:
    """Valid until the session's next edit, such as a retract or a rewind, which needs a new one."""

    def __init__(self, frame: Frame, view: View | None = None) -> None:
        self.frame = frame
        self.view = view or step.start(frame)
        self.renderer = Renderer(frame)
        self._lineage: Lineage | None = None
        self._prompt: tuple[int, Prompt] | None = None
        self._rendered: deque[Prompt] = deque(maxlen=_PROMPTS_REMEMBERED)

    @property
    def size(self) -> int:
        """An estimate of the memory held, in bytes."""
        view = self.view
        lines = sum(len(stretch.lines) for file in view.record.open_files.files for stretch in file.stretches)
        return (
            _BASE_BYTES
            + _COPIES * (self.renderer.size + len(view.record.strings.strings))
            + _BLOCK_BYTES * len(view.blocks)
            + _LINE_BYTES * lines
        )

    def advance(self, head: int) -> None:
        view, frame = self.view, self.frame
        if head <= view.head:
            return
        if self._lineage is None:
            self._lineage = Lineage(frame.log.edits(), head)
        self._lineage.extend_to(head)
        for item in self._lineage.items(frame.log, view.head):
            step.step(view, frame, item, self._lineage)
        view.head = head

    def prompt(self) -> Prompt:
        if self._prompt is None or self._prompt[0] != self.view.head:
            self._prompt = (self.view.head, self.renderer.render(self.view))
            self._rendered.append(self._prompt[1])
        return self._prompt[1]

    def prompt_in_blocks(self) -> Prompt:
        self._rendered.append(self.renderer.in_blocks(self.view, self.prompt()))
        return self._rendered[-1]

    def recent_prompt(self, etag: str) -> Prompt | None:
        return next((prompt for prompt in reversed(self._rendered) if prompt.etag == etag), None)
