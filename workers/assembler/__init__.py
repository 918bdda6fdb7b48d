"""The worker that answers requests."""
