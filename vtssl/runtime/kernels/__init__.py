"""How the towers compute: the precision, and faster routes to the same result."""
