"""The `fsdp2-ext` command."""
