"""One adapter for each library whose arrays callers may hand over."""
