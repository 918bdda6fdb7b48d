import pytest

from keepline.schemas.errors import KeeplineError
from keepline.workers.runtime.loop import run_loop


def test_the_first_named_error_is_raised_and_what_failed_with_it_is_logged(caplog):
    async def main():
        inner = ExceptionGroup("", [KeeplineError("full", "the disk"), KeeplineError("corrupt", "a page")])
        raise ExceptionGroup("", [ZeroDivisionError(), inner])

    with pytest.raises(KeeplineError, match="the disk"):
        run_loop(main)
    assert "a page" in caplog.text
    assert "ZeroDivisionError" in caplog.text
