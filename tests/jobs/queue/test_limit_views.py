import pytest

from jobs.models import Limit
from jobs.queue.actions import set_limit
from tests.support.pages import agree, form_with, forms_of, question_of


@pytest.fixture(autouse=True)
def caps(world, client):
    world.user("ann"), client.force_login(world.admin.user)
    set_limit(world.admin, None, None, {"max_gpus": 8})
    return set_limit(world.admin, "ann", None, {"max_gpus": 2})


def stored():
    return {str(one): (one.max_gpus, one.max_jobs) for one in Limit.objects.all()}


@pytest.mark.parametrize("page", ["/limits/", "/admin/jobs/limit/add/"])
def test_whom_is_chosen_first_so_a_job_cap_leaves_their_gpu_cap(client, page):
    chooser = client.get(page)
    assert 'value="user ann"' in chooser.text and not any("max_jobs" in form.fields for form in forms_of(chooser))
    form_with(client, f"{page}?for=user+ann", "Save").send(max_jobs="5")
    form_with(client, f"{page}?for=user+admin", "Save").send(max_jobs="6")
    assert stored() == {"each user": (8, None), "user ann": (2, 5), "user admin": (None, 6)}
    assert client.get(f"{page}?for=nobody").status_code == 404


@pytest.mark.parametrize("page", ["/limits/?for=user+ann", "/admin/jobs/limit/{}/change/"])
def test_a_stale_form_keeps_a_newer_cap_and_asks_before_it_replaces_one(world, client, caps, page):
    form = form_with(client, page.format(caps.id), "Save")
    set_limit(world.admin, "ann", None, {"max_gpus": 1})
    form.send(max_jobs="5")
    asked = form.send(max_gpus="")
    assert "Max GPUs" in question_of(asked).losses[0] and stored()["user ann"] == (1, 5)
    agree(asked)
    assert stored()["user ann"] == (None, 5)
