"""The pure loop, and what it records."""
