"""Checks an engine's new release against its adapter, from the source alone. The engine is never imported."""
