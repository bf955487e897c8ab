"""Which text? Nothing else in analysis turns a capture into text."""
