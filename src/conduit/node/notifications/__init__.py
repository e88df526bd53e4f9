"""Tells a person, through a command or an Apprise URL, that requests wait in their mailbox."""
