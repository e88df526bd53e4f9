"""Rooms: group conversations, built from ordinary messages. Their host node numbers the posts."""
