"""A run's policy: when to save, what to keep, where to resume, and what to upload. `checkpoint/` does the work."""
