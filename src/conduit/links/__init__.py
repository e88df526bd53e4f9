"""Links: the transports that move opaque frames between nodes."""
