"""What a run consists of: model, optimizer, random state and data position."""
