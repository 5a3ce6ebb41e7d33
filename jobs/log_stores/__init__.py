"""Forwards jobs' logs to external log stores."""
