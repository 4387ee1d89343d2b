"""The commands that need no other machine."""

import json
import stat
import subprocess
import sys

import pytest

from lightning_fleet import SettingsError, pairing_file
from lightning_fleet.settings import Settings
from tests.console.parts import outcome, report


def test_quick_commands_import_nothing_heavy():
    script = """if True:
        import sys
        from lightning_fleet.console.cli import main
        main(["info"], standalone_mode=False)
        sys.exit(", ".join({"torch", "numpy", "aiohttp", "zeroconf"} & sys.modules.keys()) or 0)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Hardware" in done.stdout


def test_info_reports_json():
    info = report("info", env={"MACFLEET_NAME": "air"})
    assert (info["name"], info["fleet"]) == ("air", None)
    assert info["hardware"]["memory_bytes"] > info["condition"]["free_memory_bytes"] > 0


def test_a_pairing_is_private_serves_every_script_and_can_be_forgotten(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert report("pair", "7", "Amber", "fox", "river")["code"] == "7-amber-fox-river"
    assert stat.S_IMODE(pairing_file.path().stat().st_mode) == 0o600
    assert json.loads(pairing_file.path().read_text()) == {"version": 1, "code": "7-amber-fox-river"}
    assert Settings.resolve().code.reveal() == "7-amber-fox-river"
    assert Settings.resolve({"MACFLEET_CODE": "8-a-b-c"}).code.number == 8
    for content, advice in (("{", "cannot be read"), ('{"version": 2}', "Upgrade")):
        pairing_file.path().write_text(content)
        with pytest.raises(SettingsError, match=advice):
            Settings.resolve()
    assert report("pair", "--forget") == {"forgotten": True}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "exitcode", "words"),
    [
        (["join"], 2, "Give the fleet's code"),
        (["join", "amber"], 2, "does not start with a number"),
        (["join", "7-a-b-c"], 2, "add --yes"),
        (["run", "absent.py"], 2, "does not exist"),
        (["bench", "--parameters", "lots"], 2, "such as 125M"),
        (["serve", "model", "--host", "192.0.2.1"], 2, "needs an API key"),
        (["status", "987654-a-b-c"], 1, "No machine of fleet 987654 answered"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_users_mistake_gets_a_sentence_and_no_traceback(arguments, exitcode, words):
    code, output = outcome(*arguments)
    assert (code, words in output, "Traceback" in output) == (exitcode, True, False), output
