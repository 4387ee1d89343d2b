"""Text as editors and spreadsheets save it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from lightning_fleet.errors import SettingsError


def read(path: Path, limit: int) -> str:
    """With one kind of line ending and no byte order mark, from UTF-8, UTF-16 or else Windows-1252."""
    try:
        with path.open("rb") as file:
            data = b"" if (is_large := path.stat().st_size > limit) else file.read(limit + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    if is_large or len(data) > limit:
        shown = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise SettingsError(f"{path} is over the limit of {shown}. Is it the right file?")
    try:
        return re.sub(r"\r+\n|\r", "\n", _decode(data)).replace("\ufeff", "").rstrip("\x1a\0")
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        raise SettingsError(
            f"{path}, line {line}: this is not plain text in a known encoding. Save it as UTF-8."
        ) from None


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
