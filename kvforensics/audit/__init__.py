"""`kvforensics audit`: made-up tenants' traffic at an engine's edges, judged by its capture."""
