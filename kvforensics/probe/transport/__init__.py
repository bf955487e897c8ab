"""Sending events to the collector process. This works without torch."""
