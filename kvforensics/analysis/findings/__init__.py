"""What went wrong: the findings and hazards of a capture, and its verdict."""
