"""Speed, memory and scale. `make bench` runs them all; docs/performance.md has the method."""
