"""The chunks of a tensor that a rank holds, and moving them to the host and between ranks."""
