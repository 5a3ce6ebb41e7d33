"""Runs the command line as `python -m skyweb`."""

from skyweb.cli import main

main()
