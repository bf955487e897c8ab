"""The events and encodings that the probe, the collector, the store and the checker share."""
