"""The process beside the engine, which checks its events as they arrive and writes them to HDF5.

An event comes in through `probes`, is renumbered and digested by `sources`, and is checked by the `pipeline`, which
writes it to `storage`. `gpu`, `alerts`, `metrics` and `peers` observe the pipeline. `main_loop` drives them all.
"""
