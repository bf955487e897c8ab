"""Turns the events of each source (an engine process, or an imported file) into the capture's events."""
