"""`--guard` on continuous batching. Nothing here is imported without it."""
