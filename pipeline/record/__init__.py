"""What a session has said and done, whatever the budget, the format and the model."""
