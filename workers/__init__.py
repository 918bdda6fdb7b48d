"""Thin processes around the pipeline. Not public interface."""
