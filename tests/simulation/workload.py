"""Random task files. Each task's envs say what it asked for, so that a machine can tell when it is overfilled."""

import json

from jobs.actions.submit import Launch
from skyweb.spec import Overrides

SERVE = "serve"  # A script that runs until it is stopped.
CPUS, GPUS = 4, 2  # Of every machine.


def random_launch(random, unfailed_jobs):
    kind = random.choices(["plain", "pipeline", "group", "array"], [3, 2, 2, 2])[0]
    tasks = [_task(random, stage, small=kind == "group") for stage in range(2 if kind in ("pipeline", "group") else 1)]
    header = {"name": kind}
    if kind == "group":
        header["execution"] = "parallel"
        if random.random() < 0.6:
            random.shuffle(members := list(tasks))
            members[0]["run"] = SERVE
            header |= {"primary_tasks": [members[1]["name"]], "termination_delay": f"{random.choice([0, 6])}s"}
    limits = {"max_parallel": random.choice([None, 1, 2]), "max_failures": random.choice([None, 1])}
    overrides = Overrides(priority=random.choice([None, None, 5]), **(limits if kind == "array" else {}))
    return Launch(
        "\n---\n".join(map(json.dumps, [header, *tasks] if len(tasks) > 1 else tasks)),
        overrides=overrides,
        num_jobs=3 if kind == "array" else None,
        after=[random.choice(unfailed_jobs)] if unfailed_jobs and random.random() < 0.25 else [],
    )


def _task(random, stage, small):
    cpus, gpus = random.choice([(1, 0), (1, 0.5), (1, 1), (2, 1), *([] if small else [(1, GPUS), (CPUS, 0)])])
    nodes = random.choice([1, 1, 1, 2] if small else [1, 1, 1, 1, 1, 2, 2, 3])
    recovery = {
        "strategy": random.choice(["FAILOVER", "EAGER_NEXT_REGION"]),
        "max_restarts_on_errors": random.choice([0, 1, 2]),
        **random.choice([{}, {"recover_on_exit_codes": [75]}]),
    }
    ours = random.choice([{}, {}, *[{"exclusive": True}] * 3, {"time_limit": "20s"}, {"max_lost_workers": 1}])
    ours = ours | random.choice([{}, {} if small else {"preemptible": True}])
    return {
        "name": f"task{stage}",
        "num_nodes": nodes,
        "resources": {"cpus": cpus, "job_recovery": recovery, **({"accelerators": f"L4:{gpus}"} if gpus else {})},
        "envs": {"STAGE": str(stage), "CPUS": str(cpus), "GPU_SHARE": str(min(gpus, 1))},
        "config": {"skyweb": ours},
        "run": "work",
        **random.choices([{}, {"setup": "prepare"}, {"event_callback": "notify"}], [6, 3, 1])[0],
    }
