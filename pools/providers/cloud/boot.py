"""The boot script, which turns a new machine into a worker, and powers the machine off if that fails."""

import re
import shlex

from pools.capacity import Room
from skyweb import protocol

ROOT = "/var/lib/skyweb"
CONSOLE_MARK = "skyweb-log: "
MAX_START_TIMEOUT = 300  # The most seconds that a new machine gets to download the agent and join.
# The abilities that a machine has once the boot script has installed its packages.
ABILITIES = ("containers", "fuse", "git", "machine-image", "mounts", "rclone")

# Every failure ends in `power_off`, so that no machine is paid for without a working agent.
_SCRIPT = r"""
mkdir -p "$ROOT" /var/lib/cloud/scripts/per-boot && cd "$ROOT"
install -m 700 "$0" /var/lib/cloud/scripts/per-boot/skyweb 2>/dev/null
exec </dev/null >>boot.log 2>&1

power_off() {
  tail -n 20 boot.log | sed "s/^/$MARK/" >>/dev/console
  shutdown -h now
  exit
}

if [ ! -e agent.pyz ]; then
  until curl -fsS --max-time 60 -o agent.new "$BUNDLE_URL"; do
    [ $SECONDS -lt "$START_TIMEOUT" ] || { echo "It could not reach $BUNDLE_URL."; power_off; }
    sleep 2
  done
  id skyweb || useradd -m -s /bin/bash skyweb
  echo 'skyweb ALL=(ALL) NOPASSWD:ALL' | install -m 440 /dev/stdin /etc/sudoers.d/skyweb
  packages="python3-venv git rclone fuse3 bubblewrap $(command -v docker podman >/dev/null || echo podman)"
  # Retry `apt-get update`: the image's own first-boot update may hold apt's lock, and `update` does not wait for it.
  DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 timeout 240 sh -c "
    for try in 1 2 3 4 5 6; do apt-get -qq update && break; sleep 5; done
    apt-get -qq -o DPkg::Lock::Timeout=120 install $packages" >packages.log 2>&1
  mv agent.new agent.pyz
fi

run_agent() {
  while true; do
    SKYWEB_JOIN_TOKEN=$JOIN_TOKEN SKYWEB_ABILITIES=machine-image python3 agent.pyz "${AGENT[@]}"
    case $? in 2 | 3 | 126 | 127) break ;; esac
    sleep 1
  done
  # If the machine holds something that could not be saved, the watcher decides when to power it off.
  [ -n "$(ls -A "$FOLDER/jobs/unsaved" 2>/dev/null)" ] || power_off
}

run_watcher() {
  until PYTHONPATH=agent.pyz python3 -m skyweb.agent.ec2_watch "${WATCH[@]}"; do
    # If the watcher keeps failing and the agent never joins, nothing else would power this machine off.
    [ -e "$FOLDER/token" ] || [ $SECONDS -lt "$START_TIMEOUT" ] || break
    sleep 1
  done
  power_off
}

run_agent &
run_watcher &
"""


def script(name: str, room: Room, url: str, join_token: str, abandon_after: float, spot_notice_url: str) -> str:
    """Returns a machine's boot script. It has no text from users, so it stays far below size limits (16 KB on EC2)."""
    folder = f"{ROOT}/{name}"
    # --cpus and --memory make the agent report the instance type's advertised size. The measured memory is less,
    # because the kernel reserves some, so a job that asked for 16 GiB would not fit a 16 GiB instance.
    agent = [f"--dir={folder}", f"--url={url}", f"--cpus={room.cpus}", f"--memory={room.memory}", "--job-user=skyweb"]
    # With --gpu-indexes, a broken GPU driver makes the agent exit and the machine power off. Without it, the agent
    # would join with no GPUs and wait for ever.
    agent.append(f"--gpu-indexes={','.join(str(gpu.index) for gpu in room.gpus)}")
    agent += ["--allow-http"] if url.startswith("http:") else []
    variables = {
        "ROOT": ROOT,
        "FOLDER": folder,
        "MARK": CONSOLE_MARK,
        "BUNDLE_URL": url + protocol.AGENT_BUNDLE,
        "JOIN_TOKEN": join_token,
        "START_TIMEOUT": str(int(min(abandon_after, MAX_START_TIMEOUT))),
    }
    watch = [folder, str(abandon_after), spot_notice_url]
    lines = ["#!/bin/bash", *(f"{key}={shlex.quote(value)}" for key, value in variables.items())]
    return "\n".join([*lines, f"AGENT=({shlex.join(agent)})", f"WATCH=({shlex.join(watch)})", _SCRIPT])


def log_lines(console_output: str) -> list[str]:
    """Returns the tail of the boot script's log, which a failing machine writes to its serial console."""
    return re.findall(f"{CONSOLE_MARK}(.*?)\r*$", console_output, re.MULTILINE)
