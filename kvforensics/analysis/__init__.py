"""Answers about a capture. Each subpackage answers one question; pyproject.toml has their order of imports."""
