"""A message's life cycle: sending, receiving, mailboxes and dispatch to handlers."""
