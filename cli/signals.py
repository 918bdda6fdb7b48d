"""Ending a command cleanly when it is told to stop."""

import signal


def treat_sigterm_as_ctrl_c() -> None:
    """SIGTERM would end the process at once. Ctrl-C raises an exception, which lets a command clean up."""
    # A shell starts a background job with SIGINT ignored, and SIGTERM would then do nothing at all.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
