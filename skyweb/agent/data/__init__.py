"""A job's code and data on the worker: uploads, git checkouts, buckets and volumes."""
