"""Read recordings from data files, for the command line."""
