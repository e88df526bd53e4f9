"""Open mode: plain JSON on well-known MQTT topics, for peers that are not paired."""

EXPOSED_FLAG = "open"
"""The persisted key in `Card.adapter_data` of an agent that is served or registered as open."""
