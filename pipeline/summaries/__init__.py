"""Optional summaries: which ranges to summarise, what to ask a model, and what to keep of its answer."""
