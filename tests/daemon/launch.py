"""`precadvisor serve` for tests. Lines of NAME=VALUE on its input change the fake driver's scenario."""

import os
import sys
import threading

from precadvisor.cli import main
from precadvisor.daemon import service
from precadvisor.trials import log


def follow_input():
    # Unbuffered, as a thread that holds the buffer's lock would abort Python's exit.
    for line in open(0, "rb", buffering=0):  # noqa: SIM115
        name, _, value = line.decode().rstrip("\n").partition("=")
        os.environ[name] = value


if __name__ == "__main__":
    # A test machine is often busy, and its trials must be kept all the same.
    worth_keeping = log.worth_keeping
    log.worth_keeping = lambda trial: worth_keeping(trial._replace(disturbance=None))
    service.LOOK_SECONDS = 0.1
    threading.Thread(target=follow_input, daemon=True).start()
    sys.argv[0] = "precadvisor"
    main()
