import subprocess
import sys

import pytest


@pytest.mark.parametrize("setup", ["pass", "gc.disable()", "gc.freeze()"])
def test_loading_the_package_leaves_the_garbage_collector_as_it_was(setup):
    code = f"""
import gc, precadvisor
{setup}
print(gc.isenabled(), gc.get_freeze_count() > 0)
precadvisor.recommend
print(gc.isenabled(), gc.get_freeze_count() > 0)
"""
    before, after = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert before == after
