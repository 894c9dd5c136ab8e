"""Opens the user's files for readers that seek in them."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from precadvisor.core.errors import BadInput
from precadvisor.core.reading import Decoded, decode
from precadvisor.core.units import printable, quote

FilePath = str | os.PathLike[str]

# A multiple of four bytes that ends in two below 128 splits no character, in any of our encodings.
_WHOLE_CHARACTERS = re.compile(rb"(?:.{4})*..[\0-\x7f]{2}|.*", re.DOTALL)


@contextmanager
def open_file(path: FilePath) -> Iterator[BinaryIO]:
    """Open a regular, non-empty file in binary mode.

    A `BadInput` raised while the file is open gets the file's name in front of its message.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise BadInput(f"expected the path of a file, not {quote(path)}")
    name = printable(os.fsdecode(path))[-200:]
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise BadInput("it is a folder; name a file in it")
        if not stat.S_ISREG(status.st_mode):  # Readers seek, and opening a pipe can block for ever.
            raise BadInput("it is not a regular file; save the data to one")
        if status.st_size == 0:
            raise BadInput("the file is empty")
        with open(path, "rb") as stream:
            yield stream
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror or error}") from None
    except BadInput as error:
        raise type(error)(f"{name}: {error}") from None


def size_of(stream: BinaryIO) -> int:
    """Return the stream's length in bytes, which leaves its position at the end."""
    return stream.seek(0, os.SEEK_END)


def read_at(stream: BinaryIO, offset: int, count: int) -> bytes:
    """Seek to `offset`, and read up to `count` bytes."""
    stream.seek(offset)
    return stream.read(count)


def decode_start(stream: BinaryIO) -> Decoded:
    """Decode the first 4 KiB of a text file, without reading the rest."""
    return decode(_WHOLE_CHARACTERS.findall(read_at(stream, 0, 4096))[0])
