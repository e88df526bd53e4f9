"""A node's durable state: SQLite, the payload log, attachment files and private prekeys."""
