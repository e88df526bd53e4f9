"""Reliable transport between nodes: liveness, routing, windows and retransmission."""
