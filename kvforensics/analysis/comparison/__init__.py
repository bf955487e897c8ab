"""Is it fixed? Two captures side by side."""
