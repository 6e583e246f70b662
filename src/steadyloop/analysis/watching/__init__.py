"""Follow runs as they train, and draw them for a terminal."""
