"""The worker that writes the store and emits pointers."""
