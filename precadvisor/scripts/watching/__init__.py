"""What runs in the script's own process. It changes none of the script's code, and raises nothing into it."""
