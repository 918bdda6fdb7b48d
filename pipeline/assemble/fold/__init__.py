"""How each event changes a view."""
