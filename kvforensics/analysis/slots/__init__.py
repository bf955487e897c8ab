"""What was in which slot, and when? Slot histories, occupancy, cache health and stored KV."""
