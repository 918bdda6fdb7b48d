"""The fold from a session's items to a view, and from a view to a prompt."""
