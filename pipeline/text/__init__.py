"""Text as such: counting its tokens, shortening it and ranking it."""
