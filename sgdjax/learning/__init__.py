"""Expected risk, and why SGD wins at scale."""
