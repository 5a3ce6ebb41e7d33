"""Runs the agent as `python -m skyweb.agent`."""

from skyweb.agent import main

raise SystemExit(main())
