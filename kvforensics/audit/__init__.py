"""`kvforensics audit`: sends synthetic tenants' traffic at an engine's edge cases, and checks the capture of it."""
