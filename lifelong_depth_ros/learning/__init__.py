"""The default method: samples in, a checked candidate out. Nothing here changes the store."""
