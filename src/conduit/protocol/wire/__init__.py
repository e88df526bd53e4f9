"""The items that nodes exchange, and the encryption of frames."""
