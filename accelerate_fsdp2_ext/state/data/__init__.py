"""A data loader's position, and loading that can start again from any position.

Fetching never draws from the generators that the model uses. A batch of map-style data is read under seeds derived from
the pass, the rank and its number. A stream's generators start where they do on stock, and run on from batch to batch.
"""
