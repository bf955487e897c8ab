"""What the guard kept from clients, and what reached them."""
