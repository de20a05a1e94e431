"""The callbacks of a run, one per concern, and those that the `callbacks` config group adds."""
