"""Agents that work together: shares between sessions, and what a child session inherits."""
