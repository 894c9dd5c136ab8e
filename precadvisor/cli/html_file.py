"""Writes the files that `--html` and its like name."""

import errno
import os
import shutil
import sys
from pathlib import Path

from precadvisor.core.errors import BadInput
from precadvisor.core.units import printable, quote
from precadvisor.runners.scratch import draft_folder


def _cannot_write(path: str, what: str, reason: str | None) -> BadInput:
    """Return the error for an unwritable output file. `what` names its content, such as "page"."""
    return BadInput(f"cannot write the {what} to {quote(path)}: {reason}")


def _is_stream(path: str) -> bool:
    """Return whether the path is a pipe or a device, such as /dev/stdout, which cannot be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def check_writable(path: str, what: str = "page") -> None:
    """Raise `BadInput` if no file could be written at `path`. Nothing on the disk is left changed.

    `what` names the file's content in the message.
    """
    given = os.path.expanduser(path)
    target = os.path.realpath(given)
    if not path or path.endswith(("/", os.sep)) or os.path.isdir(target):
        raise _cannot_write(path, what, "give a file's name, not a folder's")
    if os.path.exists(given):
        if not os.access(given, os.W_OK):
            raise _cannot_write(path, what, os.strerror(errno.EACCES))
        if not (_is_stream(given) or os.access(os.path.dirname(target), os.W_OK)):
            raise _cannot_write(
                path, what, f"its folder is read-only, so the old {what} cannot be replaced safely"
            )
        return
    try:
        open(target, "x").close()
        os.remove(target)
    except OSError as error:
        raise _cannot_write(path, what, error.strerror) from None


def write_page(path: str, page: str | bytes, what: str = "page") -> None:
    """Write the content `page` to `path` atomically, and say so on stderr.

    A full disk or a kill leaves any old file whole. `what` names the content in an error message.
    """
    given, data = os.path.expanduser(path), page.encode() if isinstance(page, str) else page
    try:
        if _is_stream(given):
            Path(given).write_bytes(data)
        else:
            target = Path(os.path.realpath(given))
            with draft_folder(target.parent) as folder:
                (draft := folder / target.name).write_bytes(data)
                if target.exists():
                    shutil.copymode(target, draft)
                os.replace(draft, target)
    except OSError as error:
        raise _cannot_write(path, what, error.strerror) from None
    print(printable(f"Wrote {path}"), file=sys.stderr)
