"""Metering of GPU-hours, CPU-hours and cost, with prices and reports."""
