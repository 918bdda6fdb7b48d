"""The streams: creating them, reading them, and comparing them with a store."""
