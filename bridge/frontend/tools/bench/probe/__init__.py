"""This folder goes on a measured script's `PYTHONPATH`, so that Python imports the probe in it."""
