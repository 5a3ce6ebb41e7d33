"""The page that lists all of an output's files, and the question before an output is deleted."""

import html
import re
from urllib.parse import urljoin

import pytest

from jobs.outputs import views
from tests.support.outputs import GROUP, content_of, save, saved
from tests.support.pages import agree, form_with, question_of

NAMES = [
    "a.txt",
    "a/b/deep",
    "a/c & d?#",
    "a0",
    " spaced /x ",
    "caf\udce9/caf\udce9",
    "<b>/É",
    *map("n/{}".format, range(7)),
]


@pytest.fixture(autouse=True)
def signed_in(world, agent, client, monkeypatch):
    monkeypatch.setattr(views, "ROWS_PER_PAGE", 3)
    client.force_login(world.admin.user)


def downloads(client, start):
    """Follows every link of the file list from `start`, and returns the contents of the files that they reach."""
    seen, waiting, found = {start}, [start], set()
    while waiting:
        reply = client.get(url := waiting.pop())
        if reply.streaming:
            found.add(content_of(reply).decode())
            continue
        links = re.findall(r'href="([^"]*)"', reply.text.partition('id="files"')[2])
        waiting += (fresh := {urljoin(url, html.unescape(link)) for link in links} - seen)
        seen |= fresh
    return found


def test_links_reach_every_file_of_the_latest_and_of_an_earlier_snapshot(world, client):
    job = world.submit()
    earlier = save(job, {name: f"old {name!a}" for name in NAMES})
    save(job, {name: ascii(name) for name in NAMES})
    assert downloads(client, f"/jobs/{job}/outputs/") == set(map(ascii, NAMES))
    link = f"/jobs/{job}/outputs/?snapshot={earlier.id}"
    assert link in client.get(f"/jobs/{job}/").text
    assert downloads(client, link) == {f"old {name!a}" for name in NAMES}


def test_a_search_covers_a_folder_and_those_in_it(world, client):
    job = world.submit(GROUP)
    for stage in (0, 1):
        save(job, {"run/Model.pt": "1", "run/model/é": "22", "run/other": "333"}, stage=stage)

    def listed(**query):
        context = client.get(f"/jobs/{job}/outputs/", query).context
        return [(one.name, one.files, one.size) for one in context["folders"]] + [
            one["name"] for one in context["files"]
        ]

    assert listed() == [("first", 3, 6), ("second", 3, 6)]
    assert listed(folder="second", search="MODEL") == ["run/Model.pt", "run/model/é"]
    assert listed(search="É") == ["first/run/model/é", "second/run/model/é"]
    assert listed(folder="first/run", page="99") == [("model", 1, 2), "Model.pt", "other"]
    assert listed(folder="fir") == listed(folder="first/run", search="run") == []


def test_deleting_first_says_what_is_lost(world, agent, client):
    job = world.submit()
    save(job, {"model": "old"})
    save(job, {"model": "weights", "log": "text"})
    agent.end(exit_code=1)
    asked = form_with(client, f"/jobs/{job}/", "Delete output").send()
    assert question_of(asked).losses == [
        "This deletes 2 snapshots for good. The output has 2 files, 11\xa0bytes.",
        "A retry can no longer go on from where the job stopped, and must start afresh.",
    ]
    assert saved(job)
    agree(asked)
    assert "No files are saved" in client.get(f"/jobs/{job}/outputs/").text
