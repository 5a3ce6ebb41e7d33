"""What the agent deletes by itself, and what it leaves because it is the only copy."""

import os
import time
from types import SimpleNamespace

from skyweb.agent.data import cleanup
from skyweb.agent.supervision import shutdown
from skyweb.agent.system.folder import Folder
from skyweb.protocol import Keep


def kept(folder, name, days=0):
    (path := folder / "jobs" / "unsaved" / name).mkdir(parents=True)
    os.utime(path, (time.time() - days * 86400,) * 2)
    return path


def test_unsent_writes_stay_for_as_long_as_the_server_says(tmp_path):
    recent, old = kept(tmp_path, "1-bucket-1", days=6), kept(tmp_path, "2-bucket-1", days=8)
    settings = SimpleNamespace(folder=str(tmp_path), jobs=str(tmp_path / "jobs"))
    Folder(tmp_path).set_keep(Keep(data=9 * 86400))
    cleanup.remove_overdue_writes(settings)
    assert old.exists()
    Folder(tmp_path).set_keep(Keep())
    cleanup.remove_overdue_writes(settings)
    assert recent.exists() and not old.exists()


def test_stopping_a_worker_leaves_what_is_not_saved(tmp_path, capsys):
    (folder := Folder(tmp_path)).create()
    folder.token.write_text("secret")
    output = kept(tmp_path, "job-1")
    (tmp_path / "jobs" / "2").mkdir()
    shutdown.stop_all(folder)
    assert list((tmp_path / "jobs").iterdir()) == [output.parent] and output.exists()
    assert str(output.parent) in capsys.readouterr().err
    folder.token.unlink()
    shutdown.stop_all(folder)
    assert not (tmp_path / "jobs").exists()
