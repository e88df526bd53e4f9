"""Which nodes are trusted: invitations, pairing and removal."""
