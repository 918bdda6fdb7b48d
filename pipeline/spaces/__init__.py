"""Spaces: named sets of sessions that may recall each other."""
