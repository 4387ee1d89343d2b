"""A fleet on one computer: run digits.py in three processes over loopback, and compare their models.

They start from different random weights, so only training together can make them equal.
Arguments are passed on to digits.py. MACFLEET_COMPRESSION chooses another compression than 2bit.
"""

import codecs
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

NAMES = ("first", "second", "third")
SCRIPT = Path(__file__).resolve().with_name("digits.py")


class Member:
    """One stand-in machine, with a folder of its own as it would have a disk of its own."""

    def __init__(self, name: str, code: str, root: Path) -> None:
        self.name = name
        self.output = ""
        folder = root / name
        folder.mkdir()
        environment = {
            **os.environ,
            "MACFLEET_CODE": code,
            "MACFLEET_NODES": str(len(NAMES)),
            "MACFLEET_NAME": name,
            "MACFLEET_INTERFACES": "loopback",
            "MACFLEET_COMPRESSION": os.environ.get("MACFLEET_COMPRESSION") or "2bit",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
            # Lightning suggests loader workers, which data this small does not need.
            "POSSIBLE_USER_WARNINGS": "off",
        }
        if sys.stdout.isatty():
            environment["FORCE_COLOR"] = "1"  # Keeps the progress bar live, though it writes to a file.
        with (folder / "output").open("wb") as log:
            command = [sys.executable, str(SCRIPT), *sys.argv[1:]]
            self.process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        self._log = (folder / "output").open("rb")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        """What it has printed since the last call."""
        text = self._decoder.decode(self._log.read())
        self.output += text
        return text

    def digest(self) -> str:
        self.read()
        match = re.search(r"sha256: (\w{64})", self.output)
        if match is None:
            sys.exit(f"{self.output}\nThe {self.name} machine printed no digest.")
        return match[1]

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()


def watch(members: list[Member]) -> None:
    """Show the first member's output until all have finished, or one has failed."""
    while True:
        exit_codes = [member.process.poll() for member in members]
        print(members[0].read(), end="", flush=True)
        if any(exit_codes):
            for member in members[1:]:
                print(f"\n--- Output of the {member.name} machine\n{member.read()}")
            failed = [member.name for member in members if member.process.returncode]
            sys.exit(f"The demo failed on: {', '.join(failed)}.")
        if None not in exit_codes:
            return
        time.sleep(0.05)


def main() -> None:
    code = "-".join([str(1 + secrets.randbelow(9999)), *(secrets.token_hex(4) for _ in range(3))])
    print(f"Starting {len(NAMES)} machines on this computer. This is the first one's output.\n", flush=True)
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fleet-demo-")))
        members = []
        for name in NAMES:
            members.append(Member(name, code, root))
            cleanup.callback(members[-1].stop)
        watch(members)
        digests = {member.name: member.digest() for member in members}
    if len(set(digests.values())) > 1:
        sys.exit(f"The machines ended with different models: {digests}")
    print(f"\nAll {len(NAMES)} machines ended with the same model, bit for bit.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        # A progress bar that was cut short leaves the cursor hidden.
        print("\x1b[?25h" if sys.stdout.isatty() else "", "Stopped.", sep="\n")
        sys.exit(130)
