"""Loaded by every Python process that the suite starts: conftest.py puts this folder on PYTHONPATH."""

import atexit
import gc

import network_guard

network_guard.install()

# Full collections, while the frameworks load and again at exit, are a quarter of a short script's time.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
