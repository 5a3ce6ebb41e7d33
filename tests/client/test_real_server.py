"""A workdir arrives as it is, from the real command line to a real worker."""

import os
import shutil
import subprocess

import pytest

from tests.support.harness import BIN, Deployment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("workdir")]
GIT = "git -c user.name=a -c user.email=a@b.test -c protocol.file.allow=always"


@pytest.fixture(scope="module")
def lab():
    with Deployment() as made:
        made.up()
        yield made


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/project").mkdir(parents=True)
    return tmp_path / "home"


@pytest.fixture
def launch(lab, home, scratch):
    """Runs a script in a job, and returns what launch and the script printed. The job cannot see `home`."""

    def run(script, folder="project", more=""):
        (scratch / "script").write_text(script)
        wait = f"until [ -e {scratch}/go ]; do sleep 0.05; done; rm {scratch}/go"
        (scratch / "task.yaml").write_text(f"workdir: .\n{more}\nrun: {wait}; bash -e {scratch}/script >{scratch}/out")
        launched = lab.cli("jobs", "launch", "-d", scratch / "task.yaml", cwd=home / folder, check=True)
        hidden = shutil.move(home, home.with_name("hidden"))
        (scratch / "go").touch()
        job = launched.stdout.strip()
        assert lab.until(job)["status"] == "SUCCEEDED", lab.log(job)
        shutil.move(hidden, home)
        return launched.stderr, (scratch / "out").read_text().split()

    return run


def sh(folder, script):
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, text=True).split()


def test_keys_stay_private_and_scripts_stay_executable(launch, home):
    sh(
        home,
        "echo k | tee key project/key; chmod 600 key project/key; echo 'echo ran' >project/go; chmod 755 project/go",
    )
    mount = "file_mounts: {~/.ssh/key: ../key}"
    assert launch("stat -c %a key ~/.ssh/key; ./go", more=mount)[1] == ["600", "600", "ran"]


def test_links_into_the_workdir_work_and_others_are_named(launch, home):
    script = "echo a >a; ln -s a near; ln -s $PWD/a far; mkdir ../elsewhere; ln -s ../elsewhere data"
    sh(home / "project", script)
    notices, printed = launch("cat near far; readlink data")
    assert printed == ["a", "a", "../elsewhere"]
    assert "not uploaded: data -> ../elsewhere." in notices


def test_what_is_newer_stays_newer_also_when_only_times_changed(launch, home):
    (home / "project/Makefile").write_text("zz.out: src.txt\n\tcp src.txt zz.out\n")
    sh(home / "project", "echo new >src.txt; echo old >zz.out; touch -d 2020-01-01 src.txt; touch -d 2020-01-02 zz.out")
    assert launch("make -s zz.out; cat zz.out")[1] == ["old"]
    sh(home / "project", "touch -d '2020-01-02 00:00:00.001' src.txt")
    assert launch("make -s zz.out; cat zz.out")[1] == ["new"]


@pytest.mark.parametrize("folder", ["tree", "project/lib"])
def test_git_knows_the_commit_of_a_worktree_or_submodule(launch, home, folder):
    start = f"git init -q; echo $PWD >a; git add a; {GIT} commit -qm first"
    sh(home, f"mkdir lib; cd lib; {start}; cd ../project; {start}; git worktree add -q ../tree")
    sh(home / "project", f"{GIT} submodule add -q {home}/lib lib")
    for _ in range(2):
        sh(home / folder, f"{GIT} commit -q --allow-empty -m more; echo edit >>a")
        questions = "git rev-parse HEAD; git status -s; git fsck --no-dangling"
        notices, printed = launch(questions, folder)
        assert (printed, "Warning" in notices) == (sh(home / folder, questions), False)


def test_a_negated_line_brings_a_file_back(launch, home):
    sh(home / "project", r"touch labels.csv big.csv; printf '*.csv\n!labels.csv\n' >.skyignore")
    notices, printed = launch("ls")
    assert (printed, "Warning" in notices, "because of .skyignore: big.csv" in notices) == (["labels.csv"], False, True)


def test_unusual_files_and_folders_arrive(launch, home):
    script = r"""mkdir empty locked; echo a >locked/a; ln locked/a twin; chmod 444 twin; chmod 555 locked; mkfifo pipe
    for name in $'line\nbreak' $'\xff' ' ' -rf 'é*?' 'a\b' "$(printf 'n%.0s' {1..255})"; do
    echo "$name" >"./$name"; done"""
    sh(home / "project", script)
    listing = r"find . -mindepth 1 ! -type p -printf '%p %y %T@\0' | sort -z | md5sum; cat ./* 2>&- | md5sum"
    notices, printed = launch(f"{listing}; stat -c %a twin")
    (home / "project/pipe").unlink()
    assert printed == [*sh(home / "project", listing), "444"]
    assert "(socket, pipe or device): pipe" in notices


@pytest.mark.parametrize("make", ["mkdir deep/private", "echo a >deep/private"])
def test_what_cannot_be_read_stops_the_launch_until_it_is_left_out(lab, home, make):
    sh(home / "project", f"mkdir deep; {make}; chmod 0 deep/private; echo 'workdir: .' >task.yaml")
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (not os.geteuid())
    command = [*as_user, BIN / "skyweb", "jobs", "launch", "-d", "task.yaml"]
    refused = subprocess.run(command, cwd=home / "project", env=lab.env, capture_output=True, text=True)
    assert "deep/private: Permission denied. Make it readable, or list it in .skyignore." in refused.stderr
    (home / "project/.skyignore").write_text("private")
    subprocess.run(command, cwd=home / "project", env=lab.env, check=True)
