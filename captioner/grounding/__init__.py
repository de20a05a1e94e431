"""Phrase grounding and region captions, and their evaluation."""
