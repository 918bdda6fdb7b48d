"""The optional worker that asks a model for summaries."""
