"""What both operators stand on. It names neither of them."""
