"""One event in, one tag out."""
