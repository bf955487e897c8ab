"""Each module writes one part of the report, as blocks."""
