"""How far did it go? The trigger of a fault, applied to a gateway's log."""
