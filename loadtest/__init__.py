"""Workloads, baselines and reports behind `keepline loadtest`."""
