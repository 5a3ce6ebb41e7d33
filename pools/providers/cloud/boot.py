"""The user data: the script that makes a new instance a worker, and ends the instance when it cannot be one."""

import shlex

from pools.capacity import Room
from pools.providers.ec2.api import Ec2Options
from skyweb import protocol

CONSOLE_MARK = "skyweb-log: "

# Powering off terminates the instance, so no way out of this script leaves one running for nothing.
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
    [ $SECONDS -lt "$PATIENCE" ] || { echo "It could not reach $BUNDLE_URL."; power_off; }
    sleep 2
  done
  id skyweb || useradd -m -s /bin/bash skyweb
  echo 'skyweb ALL=(ALL) NOPASSWD:ALL' | install -m 440 /dev/stdin /etc/sudoers.d/skyweb
  packages="python3-venv git rclone fuse3 bubblewrap $(command -v docker podman >/dev/null || echo podman)"
  # An image's own first update may hold the lock on the lists, which apt-get does not wait for.
  DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 timeout 240 sh -c "
    for try in 1 2 3 4 5 6; do apt-get -qq update && break; sleep 5; done
    apt-get -qq -o DPkg::Lock::Timeout=120 install $packages" >packages.log 2>&1
  mv agent.new agent.pyz
fi

keep_agent() {
  while true; do
    SKYWEB_JOIN_TOKEN=$JOIN_TOKEN SKYWEB_ABILITIES=machine-image python3 agent.pyz "${AGENT[@]}"
    case $? in 2 | 3 | 126 | 127) power_off ;; esac
    sleep 1
  done
}

keep_watch() {
  until PYTHONPATH=agent.pyz python3 -m skyweb.agent.ec2_watch "${WATCH[@]}"; do
    # Without an agent or a watch that starts, nothing would ever end this machine.
    [ -e "$FOLDER/token" ] || [ $SECONDS -lt "$PATIENCE" ] || break
    sleep 1
  done
  power_off
}

keep_agent &
keep_watch &
"""


def user_data(name: str, room: Room, spot: bool, options: Ec2Options, url: str, join_token: str) -> str:
    """It holds no user's text, so it stays far below EC2's 16 KB."""
    root = "/var/lib/skyweb"
    folder = f"{root}/{name}"
    # The advertised size, since the kernel keeps some memory: a job that asked for 16 GiB must fit a 16 GiB type.
    agent = [f"--dir={folder}", f"--url={url}", f"--cpus={room.cpus}", f"--memory={room.memory}", "--job-user=skyweb"]
    # With these named, a broken driver ends the machine, which would otherwise wait for ever with no GPU.
    agent.append(f"--gpu-indexes={','.join(str(gpu.index) for gpu in room.gpus)}")
    agent += ["--allow-http"] if url.startswith("http:") else []
    values = {
        "ROOT": root,
        "FOLDER": folder,
        "MARK": CONSOLE_MARK,
        "BUNDLE_URL": url + protocol.AGENT_BUNDLE,
        "JOIN_TOKEN": join_token,
        "PATIENCE": str(int(min(options.abandon_after, 300))),
    }
    watch = [folder, str(options.abandon_after), options.metadata_url if spot else ""]
    lines = ["#!/bin/bash", *(f"{key}={shlex.quote(value)}" for key, value in values.items())]
    return "\n".join([*lines, f"AGENT=({shlex.join(agent)})", f"WATCH=({shlex.join(watch)})", _SCRIPT])
