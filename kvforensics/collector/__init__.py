"""The process beside the engine, which checks its events as they arrive and writes them to HDF5.

An event comes in through `probes`, is renumbered and digested by `sources`, and is checked by the `pipeline`, which
writes it to `storage`. `gpu`, `alerts`, `metrics` and `peers` observe the pipeline. `main_loop` drives them all.

A probe is our code inside an engine process. It hands over events in batches, called frames, through a ring in shared
memory. A collector with --keep, which deletes old segments to stay within a size, is called a flight recorder.
"""
