from keepline.workers.jetstream import roster
from support.operating import on_streams


def is_on_the_roster(stack, pid):
    return pid in {place.pid for place in on_streams(stack, roster.read)}
