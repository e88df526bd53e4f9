"""Spreading membership records, profiles and load to every node of the team."""
