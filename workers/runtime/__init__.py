"""What every worker process has: an event loop, logs, metrics and health."""
