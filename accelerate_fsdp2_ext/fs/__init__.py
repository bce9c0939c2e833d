"""Where bytes live: the store, the names of a checkpoint's files, and the commit. No other code touches those files."""
