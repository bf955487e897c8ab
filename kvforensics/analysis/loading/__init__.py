"""What was recorded: from the paths that a user gives to checked streams.

`loader` opens the files and hands them to `checking`, which checks node by node: in this process, on this machine's
cores, or on a Dask cluster.
"""
