"""When a worker is given its pool's health script."""

from pools.apply import apply_pool
from pools.models import Worker


def test_the_health_script_waits_for_the_setup_that_it_checks(world):
    apply_pool(world.admin, "lab", "pool: {workers: 1}\nsetup: serve\nconfig: {skyweb: {health_check: ask}}")
    world.settle()
    agent = world.join("a", worker=Worker.objects.get(pool__name="lab"), slow_setup=True)
    assert agent.health_check is None
    agent.finish_setup()
    assert agent.health_check.script == "ask"
