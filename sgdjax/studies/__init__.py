"""Many seeds at once, and what is built on that."""
