"""The collector's side of its connections to the probes in engine processes and HTTP front ends."""
