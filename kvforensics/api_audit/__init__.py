"""A gentle audit of a rented, OpenAI-compatible endpoint. It sees only responses, so it can never rule a leak out."""
