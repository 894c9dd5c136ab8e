"""Makes stdout and stderr safe to print to, whatever their encoding, and even if they were closed."""

import codecs
import errno
import os
import sys

# For a code page that lacks them, as when Windows redirects to a file. Those in tables keep their width.
_STAND_INS = {
    "▸": ">",
    "█": "#",
    "▓": "=",
    "░": "-",
    "×": "x",
    "µ": "u",
    "−": "-",
    "·": "*",
    "→": "->",
    "≥": ">=",
    "…": "...",
    "™": "(TM)",
}


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    """Replace symbols that the stream cannot encode with ASCII. It is a codec error handler."""
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_STAND_INS.get(symbol, "?") for symbol in error.object[error.start : error.end]), error.end


def prepare_streams() -> None:
    """Reopen closed streams on the null device, and make both replace symbols that they cannot encode."""
    codecs.register_error("stand-in", _stand_in)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by the caller, or under pythonw.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
        if hasattr(stream := getattr(sys, name), "reconfigure"):
            stream.reconfigure(errors="stand-in")


def is_broken_pipe(error: OSError) -> bool:
    """Return whether an error means that the reader of stdout has gone.

    Windows reports that as an invalid argument, which may have other causes, so stdout is tried again.
    """
    if error.errno == errno.EINVAL:
        try:
            os.write(1, b"\n")
        except OSError:
            return True
    return error.errno == errno.EPIPE
