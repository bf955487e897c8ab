"""The first hour of an incident that nobody recorded: estimates from an engine's settings and a gateway's log."""
