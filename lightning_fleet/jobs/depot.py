"""A lender's temporary folder: files by their content, so that none is sent twice, and one job's copy."""

from __future__ import annotations

import contextlib
import hashlib
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from lightning_fleet.errors import ProtocolError
from lightning_fleet.jobs.messages import File
from lightning_fleet.jobs.project import MAX_FILES
from lightning_fleet.net import Bytes
from lightning_fleet.terminal import printable, size

_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # on Windows, in any folder


class Depot:
    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="macfleet-", ignore_cleanup_errors=True)
        self._root = Path(self._folder.name)
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def missing(self, files: Sequence[File]) -> list[File]:
        """Those to fetch, one for each content. Refuses a project that cannot be put here safely."""
        if len(files) > MAX_FILES:
            raise ProtocolError(f"the project has over {MAX_FILES:,} files")
        for file in files:
            if not is_safe(file.path) or len(file.digest) != 32 or file.size < 0:
                raise ProtocolError(f"the file {printable(file.path)!r} has a name that is not allowed")
        needed, free = 2 * sum(file.size for file in files), shutil.disk_usage(self._root).free
        if needed > free:
            raise ProtocolError(f"the project needs {size(needed)} of disk, and {size(free)} is free")
        return [
            file for file in {file.digest: file for file in files}.values() if not self._blob(file).exists()
        ]

    def store(self, file: File, next_chunk: Callable[[], Bytes]) -> None:
        """Chunks come until an empty one."""
        partial, digest = self._root / "partial", hashlib.sha256()
        with partial.open("wb") as opened:
            while len(chunk := next_chunk()) and opened.tell() + len(chunk) <= file.size:
                opened.write(chunk.data)
                digest.update(chunk.data)
        if len(chunk) or digest.digest() != file.digest:
            raise ProtocolError(f"{printable(file.path)} changed while it was sent")
        partial.replace(self._blob(file))

    @contextlib.contextmanager
    def laid_out(self, files: Sequence[File]) -> Iterator[Path]:
        """Copies, because the job may write to them. Only this project's files are kept for the next."""
        for blob in set(self._root.iterdir()) - set(map(self._blob, files)):
            with contextlib.suppress(OSError):
                blob.unlink()
        with tempfile.TemporaryDirectory(dir=self._root, prefix="job-", ignore_cleanup_errors=True) as folder:
            for file in files:
                path = Path(folder, file.path)
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._blob(file), path)
                path.chmod(0o700 if file.is_executable else 0o600)
            yield Path(folder)

    def _blob(self, file: File) -> Path:
        return self._root / file.digest.hex()


def is_safe(path: str) -> bool:
    """Whether the path stays inside its folder, and names an ordinary file on this system."""
    is_windows = platform.system() == "Windows"
    return len(path) < 1024 and not any(
        not part.rstrip(". ")
        or re.search(r"[\\\x00-\x1f]", part)
        or (is_windows and (":" in part or _DEVICE.fullmatch(part)))
        for part in path.split("/")
    )
