"""One module for each verb that reads a session, apart from `assemble`."""
