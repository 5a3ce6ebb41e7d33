# Functions for the tools' programs. job_tools.py sets the _SKYWEB_ variables, and `sudo` or `env -i` may drop them.

cache=${_SKYWEB_CACHE:-$HOME/.cache/skyweb/tools}
channel=${CONDA_CHANNEL_ALIAS:-https://conda.anaconda.org}
channel=${channel%/}/conda-forge
case $OSTYPE-$HOSTTYPE in
    darwin*-x86_64) platform=osx-64 ;;
    darwin*) platform=osx-arm64 ;;
    *) platform=linux-${HOSTTYPE/x86_64/64} ;;
esac
bundle=${REQUESTS_CA_BUNDLE:-${SSL_CERT_FILE:-${CURL_CA_BUNDLE:-$PIP_CERT}}}

say() { echo "[skyweb: $1]" >&2; }

# Runs the Python that the job started with, whatever it has activated since.
first_python() { PATH=${_SKYWEB_PATH:-$PATH} python3 "$@"; }

# Ends the job, because tool $1 cannot be had for reason $2. $3 is the fix, if that is not a mirror.
give_up() {
    local fix='Install it on the worker, or name a mirror in' pid=$$ callers=
    [ "$1" = uv ] && fix+=' PIP_INDEX_URL' || fix+=' CONDA_CHANNEL_ALIAS'
    [[ $2 == *'No space left'* || $2 == *'Write failed'* ]] && fix="Free some of the worker's disk"
    local message="cannot fetch $1: ${2%.}. ${3:-$fix}"
    say "$message."
    [ "$_SKYWEB_FAILURE" ] && echo "$message" >"$_SKYWEB_FAILURE"
    # Only ancestors are killed, since the script may have ended and its pid may be another process's by now.
    while ((pid > 1)); do
        callers="$pid $callers"
        [ "$pid" = "$_SKYWEB_SCRIPT" ] && kill -s KILL $callers
        if [ -d /proc/self ]; then
            set -- $(sed 's/.*) //' "/proc/$pid/stat" 2>/dev/null) && pid=${2:-0}
        else
            pid=$(($(ps -o ppid= -p "$pid") + 0))
        fi
    done
    exit 127
}

# Sets `fetched` to the folder of uv or micromamba ($1). Without it, tool $2 cannot be had.
fetch() {
    local tool place name digest
    while read -r tool place name digest; do
        [ "$tool $place" = "$1 $platform" ] && break
    done <"$tools/pins.txt"
    fetched=$cache/$1-$digest
    [ -x "$fetched/$1" ] && return
    if first_python -c '' 2>/dev/null; then
        say "fetching $1."
        name=$(first_python -I "$tools/fetch.py" "$1" "$cache" 2>&1) || give_up "$2" "${name##*$'\n'}"
    else
        [ -s "$cache/$1.error" ] && give_up "$2" "$(<"$cache/$1.error")"
        give_up "$2" "the image has no python3" "Name ${1/micromamba/conda} in setup, so that the worker fetches it beforehand"
    fi
}

# Locks descriptor $1 until it is closed. $2 says what holds it otherwise.
lock() {
    if type -P flock >/dev/null; then
        flock -n "$1" || { say "waiting for $2."; flock "$1"; }
    else
        first_python -Ic "import fcntl; fcntl.flock($1, fcntl.LOCK_EX)" 2>/dev/null
    fi
}

# Removes what a killed conda or micromamba left half unpacked below folder $1. Both write this record last.
sweep() {
    local folder
    for folder in "$1"/*-*-*/; do
        [ ! -d "$folder" ] || [ -s "$folder/info/repodata_record.json" ] || rm -rf "$folder"
    done
}

# Installs packages in prefix $1, as `micromamba install` does with the other arguments. Call `fetch` first.
install_packages() (
    prefix=$1 && shift
    export CONDA_PKGS_DIRS=$cache/base-packages
    mkdir -p "$CONDA_PKGS_DIRS" "$prefix/conda-meta" && : >>"$prefix/conda-meta/history" || exit
    exec 8>>"$cache/base-packages.lock" && lock 8 "another job's download" || exit
    while IFS= read -r folder; do sweep "$folder"; done < <(find "$CONDA_PKGS_DIRS" -type d \
        \( -name noarch -o -name "$platform" \) -prune -print)
    # The job's variables and home must not change what is installed, nor get files of micromamba's.
    unset CONDA_PREFIX CONDA_CHANNELS CONDA_ENVS_PATH "${!MAMBA_@}"
    HOME=$CONDA_PKGS_DIRS "$fetched/micromamba" install --yes --no-rc --always-copy --no-pyc \
        ${bundle:+--ssl-verify "$bundle"} --root-prefix "$CONDA_PKGS_DIRS/root" --prefix "$prefix" "$@"
)

# Prints the cause from micromamba's output $1, without any login.
cause_in() {
    local lines
    lines=$(grep -m1 -A1 -E '^(error|critical)' <<<"$1" || tail -n1 <<<"$1")
    sed -E 's#://[^/ ]+@#://#; s/^[a-z]+ +libmamba //; s/^ +//' <<<"$lines" | paste -sd' ' -
}
