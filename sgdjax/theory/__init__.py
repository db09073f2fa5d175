"""What is proved about SGD: bounds for many problems, and exact answers for least squares."""
