"""Devices that are not on this machine: the database, names, pasted captures and saved profiles."""
