"""Regains the KV that stayed in an engine's cache through a restart of the collector, or a `stop` and a `start`."""
