"""A job's data: uploads, outputs, volumes and named storage."""
