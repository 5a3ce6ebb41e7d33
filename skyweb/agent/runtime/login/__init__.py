"""Gives a job what a script has when it is run by hand on the worker, or on a machine that SkyPilot has set up."""
