"""The checker: events in, findings out. It touches no file, engine or clock.

It keeps shadow memory for each KV pool, as AddressSanitizer does for a heap. Words that recur:

- slot: one token's place in a pool. `runs` are [start, stop) ranges of slots or of positions.
- seq: an event's number. The checker has no other notion of time.
- context id: a digest of a request's tokens up to one position. A read is right if the slot has the reader's.
- claim: a request's hold on a slot, from its allocation or prefix-cache hit to its release.
- taint: the mark on KV that was computed from wrong KV.
- gap: something that went unrecorded. Reads that depend on it are unverified, which is neither right nor wrong.
"""
