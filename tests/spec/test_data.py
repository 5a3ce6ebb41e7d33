"""Parsing of a task's data and container settings: buckets, git workdirs, secret files and run options."""

import pytest

from jobs.routing.requirements import abilities_for
from skyweb.spec import SpecError, parse
from skyweb.spec.containers import first_risky
from skyweb.spec.values import BucketMount, GitSource


def task_of(yaml):
    parsed = parse(yaml, "task.yaml")
    assert not parsed.unsupported
    return parsed.spec.tasks[0]


def test_buckets_a_repository_and_a_secret_file_are_read_with_their_variables():
    task = task_of("""
        envs: {B: sets, REF: v1}
        workdir: {url: 'git@example.com:team/code.git', ref: $REF}
        managed_secrets: [{global.KEY: {mount_path: ~/.ssh/key}}]
        file_mounts:
          data: s3://$B/images/
          /out/: {name: $B, store: GCS, source: [a, b], persistent: false}
          /fast: {source: 'r2://x', mode: mount_cached, type: DATASET_RO, config: {mount_cached: {transfers: 8}}}
    """)
    assert (task.git, task.secret_files) == (GitSource("git@example.com:team/code.git", "v1"), {"~/.ssh/key": "KEY"})
    assert task.buckets == (
        BucketMount("s3://sets/images", "~/sky_workdir/data", "COPY"),
        BucketMount("gs://sets", "/out", name="sets", sources=("a", "b"), listed=True, persistent=False),
        BucketMount("r2://x", "/fast", "MOUNT_CACHED", True, {"transfers": "8"}),
    )


@pytest.mark.parametrize(
    ("yaml", "words"),
    [
        ("file_mounts: {~/data: data}", ()),
        ("file_mounts: {/data: data}", ("mounts",)),
        ("file_mounts: {data: 's3://b'}", ("rclone",)),
        ("{file_mounts: {/b: {source: 's3://b'}}, resources: {image_id: 'a/b:1'}}", ("fuse", "image:a/b:1", "rclone")),
        ("{workdir: {url: 'https://example.com/a'}, resources: {image_id: ami-1}}", ("git", "machine-image")),
    ],
)
def test_a_task_requires_only_what_it_uses(yaml, words):
    task = task_of(yaml)
    assert abilities_for(task, task.resources[0]) == words


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("workdir: {url: 'https://me:pw@example.com/a'}", "GIT_TOKEN"),
        ("workdir: {url: 'ext::sh'}", "not a repository's address"),
        ("workdir: {url: 'https://example.com/a', ref: --upload-pack=x}", "not a branch"),
        ("file_mounts: {//proc/x: data}", "belongs to the system"),
        ("file_mounts: {/b: {name: b-1, mode: MOUNT_CACHED, config: {mount_cached: {buffer_size: big}}}}", "like 64M"),
        ("envs: {SKYPILOT_DOCKER_USERNAME: me}", "SKYPILOT_DOCKER_PASSWORD and SKYPILOT_DOCKER_SERVER"),
        ("{pool: {workers: 1}, config: {docker: {run_options: --privileged}}}", "any_run_options"),
    ],
)
def test_a_mistake_is_named(yaml, message):
    with pytest.raises(SpecError, match=message):
        parse(yaml, "task.yaml")


@pytest.mark.parametrize(
    "yaml",
    ["file_mounts: {/b: {name: null}}", "file_mounts: {/b: 's3://$B'}", "resources: {image_id: 'docker:-v/:/h'}"],
)
def test_a_blank_left_in_a_published_file_validates_but_does_not_launch(yaml):
    assert parse(yaml, "task.yaml").unsupported


@pytest.mark.parametrize(
    ("options", "risky"),
    [
        ("--shm-size 8g --ulimit=memlock=-1 -e A=b --net=host --cap-add IPC_LOCK", ""),
        ("--shm-size=8g -v /:/host", "-v"),
        ("-v/:/host", "-v/:/host"),
        ("-e AWS_SECRET_ACCESS_KEY", "-e"),
        ("--cap-add=SYS_PTRACE,SYS_ADMIN", "--cap-add"),
        ("--network container:other", "--network"),
        ("--gpus all", "--gpus"),
        ("--hostname", "--hostname"),
    ],
)
def test_only_listed_run_options_are_harmless(options, risky):
    assert first_risky(options.split()) == risky
