"""Scores a prompt against a recorded session, for `keepline savings` and `keepline loadtest quality`.

It reads calls and results by rules of its own, so that a mistake of the classifier cannot hide in the score.
"""
