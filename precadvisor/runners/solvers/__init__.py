"""Dense solves for each array library. Trials and `function` call them, and snippets hold a copy."""
