"""The three protocols in which a gateway runs a turn. Each module provides a `TurnRunner`."""
