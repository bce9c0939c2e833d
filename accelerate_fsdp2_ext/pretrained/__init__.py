"""Size-limited safetensors files with an index: writing them, and reading them shard-wise."""
