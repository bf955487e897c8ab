"""Turns the raw results of an engine's forward passes into events, so that the engine's thread need not."""
