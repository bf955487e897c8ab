"""Captures on disk. docs/format.md describes the files.

A capture is a folder of HDF5 files, called segments. One collector process records a run of them, and starts each
after the first with a checkpoint of its checker, so that older ones can be deleted. An event's `seq` is its number in
its segment, from 1. An event's `runs` are something else: ranges of slots.
"""
