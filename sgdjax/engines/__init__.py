"""What advances many seeds and measures them."""
