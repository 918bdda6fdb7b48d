"""What one call did, and on what evidence. It combines the readings of a call and its result, and keeps no history."""
