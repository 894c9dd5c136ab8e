"""`precadvisor run`: watches a script's one run, and asks `tune` and `recommend` about its hot places.

`watching/`, `source.py` and `record.py` are imported into the script's own process before it starts, so they
import nothing outside Python's standard library until the script has.
"""
