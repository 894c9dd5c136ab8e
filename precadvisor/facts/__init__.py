"""Readers of database/. They trust its form, which the tests check against tests/facts/schemas/."""
