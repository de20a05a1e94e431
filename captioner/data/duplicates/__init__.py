"""Recognition of the same photo under another name, size or encoding."""
