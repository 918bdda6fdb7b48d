"""Long work is done in slices, each of which goes on from the snapshots of the one before."""

from types import SimpleNamespace

import pytest

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.queries import search_index
from keepline.pipeline.record import snapshots
from keepline.pipeline.service import Service
from keepline.pipeline.session.allowance import Allowance
from keepline.pipeline.store.shelf import DiskShelf
from keepline.schemas.inspection import ExplainRequest
from keepline.schemas.requests import SearchRequest
from keepline.workers.assembler import answering
from support.messages import busy_steps, session_of, user


@pytest.mark.parametrize("is_writable", [True, False])
@pytest.mark.parametrize("asked", [ExplainRequest(budget=2000, ref="600"), SearchRequest(query="nightly export")])
def test_long_work_ends_whether_or_not_snapshots_can_be_written(asked, is_writable, tmp_path, monkeypatch):
    if not is_writable:
        (tmp_path / "views").write_text("a file in the folder's place")
    session = session_of(user("Find out why the nightly export fails."), busy_steps(330, 60))
    files = SimpleNamespace(path=tmp_path, follow=lambda: None)
    store = SimpleNamespace(files=files, progress=lambda: SimpleNamespace(store_id="one"), is_current=lambda _: True)
    shelf = DiskShelf(store)
    side = SimpleNamespace(files=files, shelf=shelf, service=Service(session, Policy(), 1 << 26, shelf))
    monkeypatch.setattr(snapshots, "EVERY", dict(zip(snapshots.EVERY, (4, 8, 8), strict=True)))
    monkeypatch.setattr(answering, "_SLICE", Allowance(seconds=0))
    monkeypatch.setattr(answering, "_side_service", lambda _: side)
    monkeypatch.setattr(search_index, "CATALOG_EVENTS", 32)
    slices = (answering._work_a_slice(None, session.record.scope, session.record, asked) for _ in range(600))
    assert next(slices) is None
    assert any(slices)
