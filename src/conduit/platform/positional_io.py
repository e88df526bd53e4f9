"""Reading and writing a file at an offset, without moving the descriptor's position."""

import os

read_at = os.pread
write_at = os.pwrite
