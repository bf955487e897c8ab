"""Whether the cache key leaves out anything that changes KV, for each request field and each tier."""
