"""The list by which an account's servers and workers hide their files from each other's jobs."""

import socket

import pytest

from skyweb.agent.system import private_paths
from tests.agent.conftest import serving


def hidden(folder):
    return sorted(path for entry in private_paths.entries_in(folder) for path in entry.hidden)


def test_an_entry_goes_with_its_folder_unless_another_machine_made_it(tmp_path, private_path_list, monkeypatch):
    here, there, kept = (tmp_path / name for name in ("here", "there", "kept"))
    here.mkdir(), kept.mkdir()
    private_paths.register(here, [tmp_path / "old"])
    private_paths.register(here, [tmp_path / "key"])
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        private_paths.register(there)
    assert hidden(private_path_list) == [str(here), str(tmp_path / "key"), str(there)]
    here.rmdir()
    private_paths.register(kept)
    assert hidden(private_path_list) == [str(kept), str(there)]


@pytest.mark.slow
def test_a_job_sees_no_other_worker_or_server_of_its_account_and_cannot_write_their_code(new_worker, scratch):
    for name in ("other", "server", "code", "keys", "data"):
        (scratch / name).mkdir(mode=0o777)
        (scratch / name).chmod(0o777)
        (scratch / name / "file").write_text(name)
    new_worker.start(f"--hide={scratch}/keys")
    with serving(scratch / "other") as other:
        other.start()
        (other.dir / "file").write_text("the other worker's")
        private_paths.register(scratch / "server", code=[scratch / "code"])
        script = f"cd {scratch}; cat */file other/agent/file 2>/dev/null; touch code/new || echo; touch data/new"
        seen, log = new_worker.run(script, shared_paths=[str(scratch)])
    assert (seen.exit_code, log.split("touch")[0]) == (0, "codedataother")
    assert not (scratch / "code/new").exists()
