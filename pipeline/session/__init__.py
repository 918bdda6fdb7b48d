"""How events become the items of a session, and how those are read back."""
