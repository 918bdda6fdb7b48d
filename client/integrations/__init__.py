"""keepline inside agent frameworks. Each module needs its own extra."""
