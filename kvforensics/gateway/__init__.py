"""Reads a gateway's request log."""
