"""Paging through the lists of `users`."""

from datetime import UTC, datetime

import pytest

from pools.models import Pool, PoolEvent


def pages(actor, path, key, between=lambda: None):
    found, cursor = [], ""
    while cursor is not None:
        page = actor("GET", f"{path}{'&' if '?' in path else '?'}limit=1&cursor={cursor}")
        found, cursor = [*found, *page[key]], page["next"]
        between()
    return found


def test_the_pages_of_each_list_add_up_to_the_whole(team):
    for scope in ("personal", "global", "workspace"):  # Equal names, so paging must also order by id.
        team.admin("PUT", f"/secrets/{scope}.KEY", {"value": "hush"})
        team.admin("POST", "/schedules", {"yaml": "run: work", "name": scope, "cron": "0 2 * * *"})
        team.admin("POST", "/pools", {"name": scope})
        team.admin("POST", "/pools/default/tokens")
    lists = ["/users", "/workspaces", "/tokens?all_users=true", "/secrets", "/schedules", "/pools", "/audit"]
    for path in [*lists, "/pools/default/tokens", "/pools/default/events"]:
        whole = team.admin("GET", path)
        assert whole.pop("next") is None
        [(key, rows)] = whole.items()
        assert len(rows) > 1
        assert pages(team.admin, path, key) == rows, path


def test_a_pools_latest_events_come_first(team):
    for message in "abc":
        PoolEvent.objects.create(pool=Pool.objects.get(), at=datetime.now(UTC), message=message)
    assert [event["message"] for event in team.admin("GET", "/pools/default/events?limit=2")["events"]] == list("cb")


def test_a_row_that_goes_between_pages_hides_no_other(team):
    going = ["outsider", None]

    def delete():
        if going and (name := going.pop()):
            team.admin("DELETE", f"/users/{name}")

    names = [user["username"] for user in pages(team.admin, "/users", "users", delete)]
    assert names == ["admin", "outsider", "owner", "teammate", "viewer"]


@pytest.mark.parametrize("cursor", ["12", "é:é", None])
def test_a_cursor_from_elsewhere_is_refused(team, cursor):
    cursor = cursor or team.admin("GET", "/users?limit=1")["next"]
    assert team.admin("GET", f"/workspaces?cursor={cursor}", expect=400).startswith("cursor:")


def test_the_dashboards_lists_have_pages_and_the_long_ones_a_search(team, monkeypatch):
    monkeypatch.setattr("skyweb.base.web.paging.PAGE_SIZE", 1)
    for actor, name in ((team.admin, "early"), (team.owner, "late")):
        team.admin("PUT", f"/secrets/{name}", {"value": "hush"})
        actor("POST", "/schedules", {"yaml": "run: work", "name": name, "cron": "0 2 * * *"})
    browser = team.admin.browser()
    second_rows = {"schedules": "late", "secrets": "late", "users": "outsider", "workspaces": "lab"}
    for path, name in second_rows.items():
        first, second = (browser.get(f"/{path}/", {"page": number}).text for number in (1, 2))
        assert 'rel="next"' in first and f">{name}</" not in first and f">{name}</" in second
    for path, search in (("schedules", "LAT"), ("schedules", "Owner"), ("users", "OUTS")):
        assert f">{second_rows[path]}</" in browser.get(f"/{path}/", {"search": search}).text
