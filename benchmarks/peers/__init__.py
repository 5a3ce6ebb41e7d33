"""Runs the same workloads on skyweb and on other schedulers."""
