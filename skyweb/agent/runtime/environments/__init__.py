"""Starts a job's `setup` from the package environments that its owner's last identical `setup` left on this worker.

`identity` decides which setups are identical, and `probes` which of them could tell the difference. `reuse` is the
supervisor's side. The other modules run inside the job, with its rights and its view of the files, on Python 3.8.
"""
