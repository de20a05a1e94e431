"""Generation of the built-in scenes."""
