"""Caches that pool each group of tokens into one entry: DeepSeek V4's compressed KV, and GLM-5.3-Flash's indexer.

An entry is recorded in the slot of its group's last token. Until that token comes, the group's other tokens wait in
the compressor's state, a ring buffer that is recorded as a pool of its own.
"""
