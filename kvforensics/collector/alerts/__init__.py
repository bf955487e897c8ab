"""Reports findings and warnings as JSON lines, on standard error and to the command of --on-finding."""
