"""What `fsdp2-ext run` puts on the path of the processes that it starts."""
