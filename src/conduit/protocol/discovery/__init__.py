"""Which agents exist: local cards, signed profiles and address resolution."""
