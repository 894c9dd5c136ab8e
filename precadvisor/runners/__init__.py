"""What every library builds on: runners, casts, checks, kept builds, saved folders and snippets."""
