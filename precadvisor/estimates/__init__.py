"""Estimates the time of a setting that was not tried."""
