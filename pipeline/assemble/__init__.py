"""From the record and the newest items to a prompt."""
