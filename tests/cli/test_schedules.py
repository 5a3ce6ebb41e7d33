"""Editing a schedule from the command line, against a real server."""

import json


def test_an_update_keeps_what_it_does_not_give(server, tmp_path):
    def skyweb(line, **options):
        return server.cli("schedules", *line.split(), cwd=tmp_path, **options)

    def update(line):
        return json.loads(skyweb(f"update {number} {line} -o json", check=True).stdout)

    (tmp_path / "keys.env").write_text("KEY=very-quiet\n")
    (tmp_path / "yearly.yaml").write_text("workdir: .\nenvs: {STEPS: null}\nrun: echo old\n")
    (tmp_path / "other.yaml").write_text("workdir: .\nenvs: {STEPS: null}\nrun: echo new\n")
    made = skyweb("create yearly.yaml --cron @yearly --env STEPS=1 --cpus 1 --secret-file keys.env -o json", check=True)
    number = json.loads(made.stdout)["schedule_id"]
    try:
        reply = update("other.yaml --unset cpus --overlap allow")
        assert (reply["name"], reply["cron"], reply["overlap"]) == ("yearly", "0 0 1 1 *", "allow")
        assert (reply["overrides"], reply["secret_names"]) == ({"envs": {"STEPS": "1"}}, ["KEY"])
        assert "echo new" in reply["yaml"] and reply["secret_files"] == ["keys.env"]
        assert "has no gpus to unset" in skyweb(f"update {number} --unset gpus").stderr
    finally:
        deleted = skyweb(f"delete {number} -y", check=True)
    assert "its uploads and the secrets given to it" in deleted.stderr
