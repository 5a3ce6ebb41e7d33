# Functions for the Ray templates and `stay`.

first_address=${SKYPILOT_NODE_IPS%%$'\n'*}

say() { echo "[skyweb: $1]" >&2; }

# Whether something listens at HOST:PORT.
listens() { (exec 3<>"/dev/tcp/${1%:*}/${1##*:}") 2>/dev/null; }

# Prints the pid and command line of each of this job's processes whose command line matches $1.
# Without a PID namespace, other jobs' processes are in sight too.
own_processes() {
    local path
    if [ ! -d /proc/self ]; then
        ps -axEww -o pid= -o command= | grep -F "SKYWEB_PROCESS_MARKER=$SKYWEB_PROCESS_MARKER " | grep -E "$1"
        return
    fi
    for path in $(grep -lasE "$1" /proc/[0-9]*/cmdline); do
        path=${path%/cmdline}
        grep -qsxzF "SKYWEB_PROCESS_MARKER=$SKYWEB_PROCESS_MARKER" "$path/environ" &&
            echo "${path#/proc/} $(tr '\0\n' '  ' <"$path/cmdline")"
    done 2>/dev/null
}

# Prints the pids that it reads from `own_processes`, and their descendants', whose variables Ray overwrites.
with_descendants() {
    local pids
    pids=$(awk '{ print $1 }' | xargs)
    if [ -d /proc/self ]; then cat /proc/[0-9]*/stat 2>/dev/null | sed 's/ (.*) . / /'; else ps -ax -o pid= -o ppid=; fi |
        awk -v pids="$pids" '{ parent[$1] = $2 } END {
            for (pid in parent) for (up = pid; up > 1; up = parent[up]) if (index(" " pids " ", " " up " ")) { print pid; break } }'
}

# Prints the address of the head that this job's Ray node has joined, if it has a node.
joined_head() { own_processes '/raylet/rayle[t]' | sed -n 's/.* --gcs-address=\([^ ]*\).*/\1/p' | head -n1; }

# Prints the pids of this node's part of the cluster at port $1. Each of Ray's servers has that port among its options.
cluster_processes() {
    own_processes 'ra[y](let)?[/.]' | grep -E -e "--(gcs[-_]address|address|gcs_server_port)=([^ ]*:)?$1 " | with_descendants
}

# Sends TERM to the given processes, and KILL after 5 seconds.
stop() {
    kill -s TERM "$@"
    for _ in {1..25}; do
        kill -s 0 "$@" || break
        sleep 0.2
    done
    kill -s KILL "$@"
} 2>/dev/null
