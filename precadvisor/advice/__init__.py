"""Turns what is known about a question into an answer. Nothing here measures or touches the store."""
