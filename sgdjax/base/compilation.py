"""Refusing a jaxlib that computes wrong numbers."""

import jaxlib.version


def require_sound_compiler() -> None:
    # On CPU it fuses one sum into the next, wrongly from about 32,768 inner sums on. A loss
    # summed over features and then over examples is just that, in the user's code as in ours.
    if jaxlib.version.__version__ == "0.10.2":
        raise ImportError(
            "jaxlib 0.10.2 silently miscompiles nested sums (github.com/jax-ml/jax/issues/39103), "
            "so sgdjax does not run on it; install another: pip install 'jaxlib!=0.10.2'."
        )
