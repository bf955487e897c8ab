"""How an adapter describes the engine's KV cache: its pools, and the block tables that attention kernels get."""
