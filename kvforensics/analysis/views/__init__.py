"""Results as text, HTML and DataFrames. Nothing here decides anything."""
