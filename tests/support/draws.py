"""Hypothesis examples for tests that run on several ranks."""

from hypothesis import given, settings


def examples(strategy, count):
    """Drawn here, so that all ranks get the same ones."""
    drawn = []
    settings(max_examples=count)(given(strategy)(lambda case: drawn.append(case)))()
    return drawn
