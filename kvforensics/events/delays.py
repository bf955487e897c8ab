"""The files by which an audit has its engine make one transfer, save or load late.

The audit creates a file named after the kind of operation. The first such operation renames it, and then waits until
the audit removes it.
"""

VARIABLE = "KVFORENSICS_DELAYS"  # their folder; set only by `audit`, for an engine that it starts
TRANSFER = "transfer"
SAVE = "save"
LOAD = "load"
KINDS = TRANSFER, SAVE, LOAD
HELD = "held"
MAX_SECONDS = 20.0  # below the engines' own timeouts
