"""What an operator runs once, and the local stack. Not public interface."""
