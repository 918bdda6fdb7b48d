"""Reminders: text that has left the prompt, quoted again because the newest step or message makes it likely needed."""
