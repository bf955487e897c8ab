"""What may be shared? A copy of a capture that can be given to strangers."""
