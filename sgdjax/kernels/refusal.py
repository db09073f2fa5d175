"""How a kernel declines a study."""


class NoKernel(ValueError):
    """No fused kernel fits."""
