"""What the events after a text say about it. Only what the log shows is said: a doubt is not reported as a change."""

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.targets import ANY, HERE
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.session.log import part_ref
from keepline.schemas.records import Item, Labels, Part


class LaterEvents:
    """Is told of a session's items, newest first, and answers for the parts of the item that comes next."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._lineage = reach, reach.lineage
        # Each file's base name, with the paths that have it and the ref of the newest write to each.
        self._writes: dict[str, dict[str, str]] = {}
        self._snapshots: dict[str, str] = {}
        self._runs: dict[str, tuple[str, int]] = {}
        # By the position and the id of their call.
        self._results: dict[tuple[int, str], tuple[str, Part]] = {}
        self._call_comes_next = False

    def note(self, item: Item) -> None:
        if item.rejected or not self._lineage.includes(item.position):
            return
        if item.reading.parts:
            self._call_comes_next = self.leads_to_a_call(item)
        results = 0
        for index, part in enumerate(item.reading.parts):
            labels = part.labels
            results += part.kind == "result"
            if part.kind == "call":
                _, result = self._results.pop((item.position, part.call_id), ("", None))
                for path in files_written(result.labels) if result else ():
                    self._writes.setdefault(base_name(path), {}).setdefault(path, str(item.position))
            elif not self._lineage.hides(item.position, results if part.kind == "result" else None):
                ref = part_ref(item, index)
                if labels.slot:
                    self._snapshots.setdefault(labels.slot, ref)
                if part.kind == "result":
                    self._results[part.call_at, part.call_id] = ref, part
                    if labels.identity:
                        self._runs.setdefault(labels.identity, (ref, part.digest))

    def leads_to_a_call(self, item: Item) -> bool:
        """Whether the agent went on working after this item. Some formats spread one turn over several events."""
        has_call = any(part.kind == "call" for part in item.reading.parts)
        return item.reading.role == "assistant" and (has_call or self._call_comes_next)

    def result_of(self, item: Item, call: Part) -> tuple[str, Part] | None:
        return self._results.get((item.position, call.call_id))

    def outdated(self, item: Item, part: Part | None) -> str:
        """Why the part no longer holds, or nothing if the log does not say so."""
        if remark := self._reach.remark(item):
            return remark
        if part is None:
            return ""
        labels = part.labels
        if part.kind != "call" and labels.slot in self._snapshots:
            return f"replaced by ref {self._snapshots[labels.slot]}"
        newest, digest = self._runs.get(labels.identity, ("", part.digest))
        if part.kind == "result" and digest == part.digest and newest:
            # The newest run gave the same text, so what was written in between did not change it.
            return ""
        for path in labels.writes if part.kind == "call" else labels.reads if labels.shows_file else ():
            for written, ref in self._writes.get(base_name(path), {}).items():
                if _is_same_file(path, written):
                    return f"{base_name(path)} was written at ref {ref}"
        if part.kind == "result" and newest:
            return f"the same call gave another result at ref {newest}"
        return ""


def files_written(result: Labels) -> list[str]:
    """Nothing for a call that failed, or for an unknown tool, which is only guessed to write the paths it is given."""
    if result.error or reasons.DEFAULT in result.reasons:
        return []
    # Every commit writes to the repository's own folder, which is no file that anybody reads.
    return [path for path in result.writes if path not in (ANY, HERE) and base_name(path) != ".git"]


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def _is_same_file(one: str, other: str) -> bool:
    """A relative path is taken for the absolute one that ends with it."""
    short, long = sorted((one, other), key=len)
    return short == long or (long.startswith("/") and long.endswith(f"/{short}"))
