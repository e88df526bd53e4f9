"""Real coding-agent hosts, each in a pseudo-terminal, against a mock model on loopback."""
