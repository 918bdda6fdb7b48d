"""How useful the prompts of a policy are, measured on recorded transcripts."""
