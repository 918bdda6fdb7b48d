"""The logic. No NATS in here, and I/O only in the store. Not public interface."""
