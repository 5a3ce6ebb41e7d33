# One shard of job/tickets.txt. With no resources stated, it has a worker to itself while it runs.
name: sort-tickets

# These files lie over the pool's, so shard.py can import its model.py, and new input needs no new workers.
workdir: job

run: python shard.py tickets.txt
