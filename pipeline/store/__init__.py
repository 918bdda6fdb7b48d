"""The LMDB copy of the log."""
