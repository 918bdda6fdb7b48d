"""The reasons that the join acts on. It sees labels only, so this is how the classifier tells it what it found."""

DEFAULT = "default"
# The built-in rule that guesses from a tool's name. A server's own word that the tool writes overrules it.
READ_VERB = "read-verb"

HEADER_ORIGIN = "header:origin"
HEADER_HALF_LIFE = "header:half-life"
HEADER_IDEMPOTENCY = "header:idempotency"
HEADER_ERROR = "header:error"
HEADER_KEY = "header:key"

# On a call: its results, or its flagged errors, are the host's words and never a file's, a page's or a script's.
HOST_WRITES = {"results": "host-writes:results", "errors": "host-writes:errors"}

# On a result. All but the first are followed by the rule's name.
FLAGGED = "error:flagged"
ERROR = "error:"
ERROR_LINE = "error-line:"
STUB = "stub:"
OBJECTION = "objection:"
