#!/usr/bin/env python3
"""Runs Django's management commands in a checkout, like `skyweb manage`."""

from skyweb.manage import main

if __name__ == "__main__":
    main()
