"""The keepline command."""
