"""The Django app for jobs: launching, scheduling and following them, and the features around them."""
