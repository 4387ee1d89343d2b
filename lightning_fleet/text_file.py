"""Text as editors and spreadsheets save it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from lightning_fleet.errors import SettingsError
from lightning_fleet.terminal import printable

# A file that was converted twice has several returns. Each run is tried once, or a long one takes minutes.
_WINDOWS_ENDING = re.compile(r"\r(?<!\r\r)\r*+\n")


def read(path: Path, limit: int) -> str:
    """With one kind of line ending and no byte order mark, from UTF-8, UTF-16 or else Windows-1252."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            # `read` reserves all that it is asked for. A pipe or a device has no size.
            data = b"" if size > limit else file.read(size if path.is_file() else limit + 1)
    except OSError as error:
        raise SettingsError(printable(f"Cannot read {path}: {error.strerror}.", 1000)) from None
    if max(size, len(data)) > limit:
        shown = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise SettingsError(f"{path} is over the limit of {shown}. Is it the right file?")
    try:
        text = _decode(data)
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        raise SettingsError(
            f"{path}, line {line}: this is not plain text in a known encoding. Save it as UTF-8."
        ) from None
    return _WINDOWS_ENDING.sub("\n", text).replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a\0")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    for encoding, high_bytes in (("utf-16-le", data[1:200:2]), ("utf-16-be", data[:200:2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return data.decode(encoding, "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        text = data.decode(errors="replace")
        # A few broken bytes among good UTF-8 must not turn all of it into Windows-1252.
        is_mostly_utf8 = len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd")
        if is_mostly_utf8:
            raise
        return data.decode("cp1252")
