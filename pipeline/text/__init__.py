"""Counting a text's tokens, shortening it and ranking it. Nothing here knows of messages or sessions."""
