"""`--guard`, in the collector: tells each engine how far the checker has come, and which requests failed."""
