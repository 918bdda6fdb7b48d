"""What agents import. The names listed here are public; the modules beside this one are not."""

from keepline.client.blocking import BlockingClient, BlockingSession
from keepline.client.client import Client
from keepline.client.context import Context
from keepline.client.session import Session
from keepline.schemas.errors import KeeplineError
from keepline.schemas.redaction import redact_secrets
from keepline.schemas.requests import Page, SearchReply, State

__all__ = [
    "BlockingClient",
    "BlockingSession",
    "Client",
    "Context",
    "KeeplineError",
    "Page",
    "SearchReply",
    "Session",
    "State",
    "redact_secrets",
]
