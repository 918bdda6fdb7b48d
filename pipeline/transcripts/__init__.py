"""Recorded transcripts, read into events."""
