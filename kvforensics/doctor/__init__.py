"""Checks an engine's version and settings before it is restarted under capture."""
