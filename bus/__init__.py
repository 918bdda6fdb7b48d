"""NATS for agents, workers and commands alike. Not public interface."""
