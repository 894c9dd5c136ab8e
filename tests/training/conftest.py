import os
from importlib.util import find_spec

# These tests define torch modules as they are imported. In CI a missing torch is an error.
collect_ignore_glob = [] if find_spec("torch") or os.environ.get("CI") == "true" else ["*.py"]
