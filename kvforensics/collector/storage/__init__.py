"""The files in a capture's folder while it is recorded, and keeping them within --keep."""
