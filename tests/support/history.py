"""Writes a team's job history straight to the database. Histories of any length have the same most recent days."""

import random
from datetime import timedelta

from django.db import connection

from jobs.listing import counts
from jobs.models import Job, Label, Submission
from pools.models import Pool
from skyweb.base.database import writing
from skyweb.base.db import bulk, sql
from users.models import Workspace

FILE = "name: train\nresources: {cpus: 4, accelerators: 'L4:1'}\nrun: python train.py"
DAY = [1] * 250 + [10] * 6 + [30] * 3 + [100] * 2 + [400]  # The sizes of a day's submissions: 1,000 jobs.
OUTCOMES = {"SUCCEEDED": 80, "FAILED": 12, "FAILED_SETUP": 2, "CANCELLED": 6}
WORDS = ["train", "eval", "tokenize", "export", "sweep", "distill", "embed", "render"]
MODELS = ["llama", "bert", "resnet", "whisper", "unet"]
USERS, NEW_NAMES = 20, 0.4  # NEW_NAMES is the fraction of submissions that have a unique name.


def seed_history(world, size):
    """Adds `size` ended jobs, each with a task, an attempt and an allocation, and then 32 running and 136 waiting."""
    users = [world.user(f"user-{number}") for number in range(USERS)]
    default = Workspace.objects.get(name="default")
    spaces = [default, Workspace.objects.create(name="open"), Workspace.objects.create(name="closed", private=True)]
    pools = [Pool.objects.get(name="default"), Pool.objects.create(name="spare", workspace=default)]
    agents = [world.join(f"gpu-{number}", cpus=64, gpus=["L4"] * 8) for number in range(4)]
    model = Job.objects.get(id=world.submit(FILE))
    next(agent for agent in agents if agent.job_ids).end(model.id)
    days = range(size // sum(DAY) - 1, -1, -1)
    for start in range(0, len(days), 20):
        with writing():
            for age in days[start : start + 20]:
                _seed_day(model, world.now - timedelta(days=age + 1), age, users, spaces, pools)
    for user in users[:8]:
        world.submit(FILE, user, num_jobs=20)
        world.submit(FILE, user)


def _seed_day(model, day_start, age, users, spaces, pools):
    rng, submissions, labels, jobs = random.Random(age), [], [], []
    first_submission, first_job = _last_id(Submission) + 1, _last_id(Job) + 1
    for index, members in enumerate(rng.sample(DAY, len(DAY))):
        key, number = first_submission + index, rng.randrange(USERS)
        at = connection.ops.adapt_datetimefield_value(day_start + timedelta(days=index / len(DAY)))
        name = f"{rng.choice(WORDS)}-{rng.choice(MODELS)}"
        name += f"-{rng.getrandbits(32):08x}" * (rng.random() < NEW_NAMES)
        owner_and_workspace = users[number].user.id, rng.choice([spaces[0], spaces[number % 3]]).id
        pool_id = rng.choices(pools, [4, 1])[0].id
        submissions.append((key, *owner_and_workspace, at, members, members > 1))
        labels.append(Label(submission_id=key, key="team", value=["vision", "nlp"][number % 2]))
        if rng.random() < 0.2:
            labels.append(Label(submission_id=key, key="study", value=f"s{age // 7}"))
        for rank, status in enumerate(rng.choices(list(OUTCOMES), OUTCOMES.values(), k=members)):
            jobs.append((first_job + len(jobs), key, rank, name, *owner_and_workspace, pool_id, status, at))
    columns = ["id", "owner_id", "workspace_id", "created_at", "num_jobs", "is_array"]
    _copy(model.submission, columns, submissions)
    bulk.insert(labels)
    columns = ["id", "submission_id", "rank", "name", "owner_id", "workspace_id", "pool_id", "status", "submitted_at"]
    failure = "CASE WHEN substr(column8, 1, 6) = 'FAILED' THEN '`run` failed with exit code 1.' ELSE '' END"
    # Set `tallied` in the insert, since updating a million rows afterwards takes minutes.
    _copy(model, columns, jobs, ended_at="column9", failure_reason=failure, tallied="TRUE")
    job_ids = [job[0] for job in jobs]
    for start in range(0, len(job_ids), counts.ROUND):
        counts.add(job_ids[start : start + counts.ROUND])
    task, node = model.tasks.get(), model.allocations.get()
    _insert(task, "jobs_job made", f"made.id >= {first_job}", job_id="made.id")
    tasks = f"made.job_id >= {first_job}"
    _insert(node.attempt, "jobs_task made", tasks, task_id="made.id")
    attempt = "(SELECT id FROM jobs_attempt WHERE task_id = made.id)"
    _insert(node, "jobs_task made", tasks, job_id="made.job_id", task_id="made.id", attempt_id=attempt)


def _last_id(model):
    return model.objects.order_by("id").values_list("id", flat=True).last()


def _copy(row, columns, values, **computed):
    """Inserts copies of a row that differ in `columns`. The first column must be the id."""
    given = {column: f"column{index + 1}" for index, column in enumerate(columns)}
    _insert(row, f"(VALUES {', '.join(['%s'] * len(values))}) AS copies", "TRUE", *values, **given, **computed)
    if connection.vendor == "postgresql":
        sql.values(f"SELECT setval(pg_get_serial_sequence('{row._meta.db_table}', 'id'), %s)", values[-1][0])


def _insert(row, source, condition, *parameters, **computed):
    """Inserts a copy of a row for each row of `source` that meets `condition`."""
    table, fields = row._meta.db_table, row._meta.concrete_fields
    columns = {field.column: f'model."{field.column}"' for field in fields if not field.primary_key} | computed
    names, selected = ", ".join(f'"{name}"' for name in columns), ", ".join(columns.values())
    joined = f"{table} model CROSS JOIN {source} WHERE model.id = {row.id} AND {condition}"
    sql.values(f"INSERT INTO {table} ({names}) SELECT {selected} FROM {joined}", *parameters)
