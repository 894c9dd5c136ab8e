"""The background service: a thin front end over `api`. Its own process never initialises CUDA."""

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8471
