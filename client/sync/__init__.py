"""Making a session match a host's own list of messages.

A host hands over its whole history before every model call. Each message gets a fingerprint: a hash that ignores what
hosts change without meaning to, such as cache markers. An event's id holds that fingerprint, so any process can read
the log into a tree of messages, with a branch for each rewind, without reading their content. The history is matched
against the tree. Messages past the match are published, after a rewind if the history has left the current branch.

Before the match, a message that the host sends back in another shape is replaced by its stored copy, and recall rounds
that the host never saw are put back in (`echoes`, `recognise`).
"""
