"""Making a session match a host's own list of messages, which is the truth.

A host hands over its whole history before every model call. Each message gets a fingerprint: a hash that ignores what
hosts change without meaning to, such as cache markers. An event's id holds that fingerprint and a label (`echoes`), so
any process can read the log into a `tree` of messages without reading their content.

`matching` pairs the history with a branch of the tree. `plan` then says what must be published: a rewind where the
history has left the branch, a drop or a replacement for what it lacks or has changed, and its new messages.
`settled` spares both the part that the request before has already compared. `carrying` adds the retracts and
pins that messages need under new refs.
"""
