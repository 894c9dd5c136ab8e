"""The logic behind the public functions, which the command line and the daemon share."""
