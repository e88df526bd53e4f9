"""The daemon: it drives one engine, and serves the local socket."""
