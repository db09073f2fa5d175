"""Setting measurements beside the theory."""
