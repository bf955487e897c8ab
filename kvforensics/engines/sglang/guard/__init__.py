"""`--guard` on SGLang. Nothing here is imported without the flag."""
