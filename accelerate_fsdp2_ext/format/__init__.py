"""What the bytes of a checkpoint mean. Nothing here reads or writes a file."""
