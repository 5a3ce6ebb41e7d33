"""The CPUs for which a job's libraries size their thread pools."""


def test_only_a_job_that_names_its_cpus_is_held_to_them(world):
    agent = world.join("a")
    for resources in ("{cpus: 0.5}", "{cpus: 2+}", "{}"):
        world.submit(f"run: work\nresources: {resources}")
    assert [assignment.cpus for assignment in agent.running] == [0.5, 2, 0]
