"""Update rules. Each is an immutable pytree with `init` and `update`."""
