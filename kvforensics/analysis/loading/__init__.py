"""Checking captures node by node: here, on this machine's cores or on a Dask cluster, with the same result."""
