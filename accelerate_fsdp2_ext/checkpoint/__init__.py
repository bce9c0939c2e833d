"""The mechanism: a `Checkpointer`, one save and one load. It knows nothing of numbering, clocks or mirrors."""
