"""Expectations without sampling, for problems whose gradient is linear in x."""
