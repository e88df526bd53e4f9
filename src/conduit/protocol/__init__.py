"""The rules of a node, with no I/O, clock or randomness of their own. `engine` is the interface."""
