"""Runs the command line, as `python -m conduit`."""

from conduit.frontends.cli.main import main

main()
