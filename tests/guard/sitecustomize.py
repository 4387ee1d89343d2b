"""Loaded by every Python process that the suite starts: conftest.py puts this folder on PYTHONPATH."""

import network_guard

network_guard.install()
