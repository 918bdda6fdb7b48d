"""From blocks to the bytes of a prompt."""
