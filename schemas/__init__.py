"""What travels on the wire and rests in the store. Imports nothing else of keepline."""
