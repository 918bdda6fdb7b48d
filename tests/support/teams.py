"""Helpers for tests of teams."""

import base64
import io
import random

from PIL import Image

from keepline.pipeline import shares
from keepline.schemas.subjects import Scope
from support import messages

SETTINGS = (
    '[teams]\nrelease = ["planner", "worker-*"]\nsupport = ["helpdesk", "worker-1"]\nreview = ["planner", "worker"]\n'
)
TEAMS = {"release": ["planner", "worker-*"]}


def settings_in(folder, text=SETTINGS):
    """The environment for a stack with these settings."""
    path = folder / "keepline.toml"
    path.write_text(text)
    return {"KEEPLINE_CONFIG": str(path)}


def png(side=64):
    data = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(side).randbytes(3 * side * side)).save(data, "PNG")
    return base64.b64encode(data.getvalue()).decode()


def delivered(text, note=""):
    body = {"from": {"agent": "worker-1", "session": "s", "ref": "3"}, "text": text, "note": note}
    return messages.directive("share", body)


def carry(sender, receiver, ref, note=""):
    """Do a courier's work between two local sessions. Returns the delivery's ref."""
    body = {"ref": ref, "to": {"agent": "planner", "session": "p"}, "note": note}
    share = sender.add(body, {"Keepline-Kind": "share"})
    order = shares.read_order(sender.memory, Scope("worker-1", "w"), share.position, TEAMS)
    event = shares.delivery(sender.memory, order)
    return str(receiver.add(event.body, event.headers).position)
