"""Runs in HyperQueue's environment: starts a cluster with argv[1] slots, and answers JSON requests line by line."""

import json
import os
import sys
import time

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # HyperQueue prints tables to stdout.
with LocalCluster(worker_config=WorkerConfig(cores=int(sys.argv[1]))) as cluster:
    client, submitted = cluster.client(), None
    print("ready", file=replies)
    for verb, *arguments in map(json.loads, sys.stdin):
        if verb == "submit":
            script, count, logs = arguments
            job = Job()
            for number in range(count):
                job.program(["bash", "-c", script], stdout=f"{logs}/{number}.log", stderr=None)
            sent = time.time()
            submitted = client.submit(job)
            reply = [sent, time.time()]
        else:
            time.sleep(0.1)  # Let a short job end first, or `wait_for_jobs` would take a whole second.
            reply = client.wait_for_jobs([submitted])
        print(json.dumps(reply), file=replies)
