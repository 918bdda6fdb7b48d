"""The worker that tags each event."""
