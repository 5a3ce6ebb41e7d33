"""Tasks in the agent that stop a job before it uses up the worker's disk or memory."""
