"""The `sudo` that jobs get. It gains no rights: it only makes its command believe that it is root.

It is written in sh and Perl, since a container may lack Python, and every system with apt has both.
"""

import os
import shutil
from pathlib import Path

from skyweb.agent.runtime import job_commands
from skyweb.agent.sandbox import seccomp
from skyweb.agent.sandbox.system_layer import COMMANDS
from skyweb.agent.system.settings import WorkerSettings

# These run as root even without `sudo`, as task files that are written for containers expect.
PACKAGE_MANAGERS = ("apt", "apt-get", "add-apt-repository", "dpkg", "dnf", "microdnf", "yum", "apk")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_SUDO = r"""#!/bin/sh
# skyweb's sudo. Under the name of a package manager, it runs that as root.
here=$(readlink -f "$0") system=@SYSTEM_PATH@
here=${here%/*} target=root shell= login= sets_home= background= asks=
fail() { echo "sudo: $*" >&2; exit 1; }
[ "${0##*/}" = sudo ] || set -- "${0##*/}" "$@"

while :; do
    case $1 in
    --) shift; break ;;
    --user=* | --group=* | --chdir=* | --prompt=*) word=$1; shift; set -- "${word%%=*}" "${word#*=}" "$@"; continue ;;
    -[ugDp]?*) word=$1; shift; set -- "${word%"${word#??}"}" "${word#??}" "$@"; continue ;;
    -[!-]?*) word=$1; shift; set -- "${word%"${word#??}"}" "-${word#??}" "$@"; continue ;;
    -u | --user | -g | --group | -p | --prompt | -D | --chdir)
        [ $# -gt 1 ] || fail "$1 needs a value"
        case $1 in -u | --user) target=$2 ;; -D | --chdir) cd "$2" || exit 1 ;; esac
        shift ;;
    # Variables and groups are always kept, and no password is asked for.
    -E | --preserve-env | --preserve-env=* | -P | --preserve-groups) ;;
    -n | --non-interactive | -S | --stdin | -A | --askpass) ;;
    -k | -K | -v | --reset-timestamp | --remove-timestamp | --validate) asks=1 ;;
    -l | --list) asks=list ;;
    -H | --set-home) sets_home=1 ;;
    -s | --shell) shell=1 ;;
    -i | --login) shell=1 login=-l sets_home=1 ;;
    -b | --background) background=1 ;;
    -V | --version) echo "Sudo of skyweb"; exit ;;
    -*) fail "a job's sudo has no option $1" ;;
    *=*) case ${1%%=*} in *[!A-Za-z0-9_]*) break ;; esac; export "$1" ;;
    *) break ;;
    esac
    shift
done

case ${1##*/} in shutdown | poweroff | halt | reboot)
    echo "[skyweb: \`sudo ${1##*/}\` does nothing in a job. The job ends when \`run\` does, or at its time limit]" >&2
    exit 0 ;;
esac
uid=$(id -u)
[ "$uid" = 0 ] || [ -w /usr/bin ] || fail "this job cannot be root, since skyweb saw no sudo in its setup, its run or \
the shell scripts that they name. Add the line \`sudo true\` to setup. In a container, also leave out --user."
[ "$asks" = list ] && { echo "(ALL) NOPASSWD: ALL"; exit; }
[ $# = 0 ] && [ -z "$shell" ] && { [ "$asks" ] && exit; fail "name a command to run"; }
[ "$uid" = 0 ] && [ "$SUDO_UID" ] || export SUDO_UID=$uid SUDO_GID=$(id -g) SUDO_USER=${USER:-$uid}

case $target in
'#'*) entry=$(getent passwd "${target#?}") ;;
root) entry=root:x:0:0::/root: ;;
*) entry=$(getent passwd "$target") ;;
esac
[ "$entry" ] || fail "unknown user $target"
IFS=: read -r target _ target_uid target_gid _ home _ <<END
$entry
END
export USER="$target" LOGNAME="$target" PATH="$PATH:$system" DEBIAN_FRONTEND="${DEBIAN_FRONTEND:-noninteractive}"
[ "$sets_home" ] && [ -w "$home" ] && export HOME="$home"
[ "$login" ] && cd
if [ "$shell" ] && [ $# -gt 0 ]; then
    set -- bash $login -c "$(printf '%s\n' "$@" | sed 's/[^A-Za-z0-9_$-]/\\&/g; s/^$/""/' | tr '\n' ' ')"
elif [ "$shell" ]; then
    set -- bash $login
fi

name=${1##*/}
case $name in @MANAGERS@)
    # Packages' scripts must find the system's Python, and not the job's.
    PATH=$system
    shift; set -- "$name" "$@" ;;
esac
command -v "$1" >/dev/null || fail "$1: command not found"

if [ "$SUDO_UID" != 0 ]; then
    export APT_CONFIG="${APT_CONFIG:-$here/apt.conf}" DPKG_FORCE="${DPKG_FORCE:-security-mac,downgrade,unsafe-io}"
    case $name in apt | apt-get | dpkg)
        # Installing a package starts no service, and does not index all the manuals again.
        policy=/usr/sbin/policy-rc.d
        [ -e $policy ] || { printf '#!/bin/sh\nexit 101\n' >$policy && chmod 755 $policy; }
        rm -f /var/lib/man-db/auto-update
        mkdir -p /run/lock 2>/dev/null ;;
    esac
    command -v perl >/dev/null && set -- env PERL_BADLANG=0 perl "$here/pretend.pl" "$target_uid" "$@"
elif [ "$target_uid" != 0 ]; then
    set -- setpriv --reuid="$target_uid" --regid="$target_gid" --init-groups "$@"
fi

# A new machine has fresh lists of packages, so task files often leave out the update.
case "$name: $* " in apt:*" install "* | apt-get:*" install "*)
    fresh=$(find /var/lib/apt/lists -name '*Packages*' 2>/dev/null)
    [ "$fresh" ] && [ "$SUDO_UID" != 0 ] && fresh=$(find /var/lib/apt/skyweb-updated -mtime -1 2>/dev/null)
    [ "$fresh" ] || "$here/sudo" apt-get update -qq -o Acquire::Retries=0 </dev/null >&2 ;;
esac
[ "$background" ] || exec "$@"
"$@" &
"""

_PRETEND = r"""# Runs a command as a pretended root, unless the first argument is another user's id.
my $target = shift;
my $name = $ARGV[0] =~ s{.*/}{}r;
my $user = (stat "/proc/self/status")[4];
my %is_layer;
open my $table, "<", "/proc/self/mountinfo";
/^\S+ \S+ (\d+):(\d+) .* - (fuse\S*)?overlay/ and $is_layer{$1 << 8 | $2 & 255 | $2 >> 8 << 20} = 1 while <$table>;

# The job may replace the system's files, but not change, rename or hard-link them. So this replaces one with a copy.
sub own {
    my ($path, $is_deep) = @_;
    my @found = lstat $path or return;
    my ($folder, $copy) = ($path =~ m{(.*/)}s ? $1 : ".", "$path.skyweb-$$");
    if (-d _) {
        return unless $is_deep and $is_layer{$found[0]} and opendir my $entries, $path;
        /^\.\.?$/ or own("$path/$_", 1) for readdir $entries;
    } elsif ($is_layer{(stat $folder)[0]}) {
        if (-l $path) {
            symlink readlink $path, $copy or return;
        } else {
            # In a user namespace, every other user's file seems to be nobody's.
            return if $found[4] == $user and ($user != 65534 or chmod $found[2] & 07777, $path);
            return unless -f _ and open my $from, "<:raw", $path;
            return unless open my $to, ">:raw", $copy;
            my ($size, $data);
            print $to $data while $size = read $from, $data, 1 << 20;
            defined $size and close $to or return unlink $copy;
            chmod $found[2] & 0777, $copy;
            utime @found[8, 9], $copy;
        }
        rename $copy, $path or unlink $copy;
    }
}

sub output_of {
    my $pid = open(my $output, "-|") // return;
    $pid or open STDERR, ">", "/dev/null" and exec @_ or exit 127;
    map s/\n//r, <$output>;
}

if ($name eq "dpkg" and grep /^(-i|--install|--unpack|-r|--remove|-P|--purge)$/, @ARGV) {
    # dpkg keeps a hard link to each file that it replaces.
    my @words = map { -d $_ ? glob qq("$_/*.deb") : $_ } grep !/^-/, @ARGV[1 .. $#ARGV];
    my @names = map { -f $_ ? output_of("dpkg-deb", "-W", '--showformat=${Package},${Replaces}', $_) : $_ } @words;
    my %is_named = map { /([^\s:(]+)/ ? ($1, 1) : () } map { split /,/ } @names;
    my @installed = grep $is_named{s/:.*//r}, output_of("dpkg-query", "-W", '-f${binary:Package}\n');
    own(s{^(diverted by|locally diverted|package diverts others) .*?to: }{}r)
        for @installed ? output_of("dpkg-query", "-L", @installed) : ();
} elsif ($name =~ /^(tee|chmod|cp|mv|ln|touch|truncate|dd|patch|curl|wget)$/) {
    my $is_deep = $name eq "chmod" && grep /^(-[a-z]*R|--recursive)/, @ARGV;
    for my $path (map s/^(of|--output|--output-document)=//r, @ARGV[1 .. $#ARGV]) {
        own($_, $is_deep) for $path, -l $path ? output_of("readlink", "-f", $path) : ();
    }
}

# In a user namespace the job's files also seem to be root's, which programs such as sshd and exim insist on.
sub enter_namespace {
    my @maps = (setgroups => "deny", uid_map => "0 $< 1", gid_map => "0 " . int($() . " 1");
    syscall(@UNSHARE@, 0x10000000) == 0 or return;
    while (my ($name, $text) = splice @maps, 0, 2) {
        open my $file, ">", "/proc/self/$name" or return;
        syswrite $file, $text or return;
    }
    1;
}

if ($target == 0 and $< != 0) {
    # A child tries first, since AppArmor may allow the namespace and then refuse its maps.
    my $child = fork // die "sudo: $!\n";
    $child or exit !enter_namespace();
    waitpid $child, 0;
    $? or enter_namespace();
    my $filter = pack "H*", "@FILTER@";
    syscall(@PRCTL@, 38, 1, 0, 0, 0);  # PR_SET_NO_NEW_PRIVS
    syscall(@PRCTL@, 22, 2, pack("S x6 P", length($filter) / 8, $filter), 0, 0);  # PR_SET_SECCOMP
}
exec { $ARGV[0] } @ARGV or die "sudo: $ARGV[0]: $!\n";
"""

_APT_CONF = f"""\
APT::Sandbox::User "root";
APT::Update::Post-Invoke-Success {{ "touch /var/lib/apt/skyweb-updated"; }};
Dpkg::Use-Pty "false";
Dir::Bin::dpkg "{COMMANDS}/apt/dpkg";
"""


def install(settings: WorkerSettings) -> None:
    """Writes the files of COMMANDS. Its folder `first` goes first on the PATH of a job that has a layer."""
    folder = Path(settings.commands, os.path.basename(COMMANDS))
    prctl, unshare, program = seccomp.pretended_root()
    pretend = _PRETEND.replace("@PRCTL@", str(prctl)).replace("@UNSHARE@", str(unshare))
    files = {
        "sudo": _SUDO.replace("@SYSTEM_PATH@", _SYSTEM_PATH).replace("@MANAGERS@", " | ".join(PACKAGE_MANAGERS)),
        "pretend.pl": pretend.replace("@FILTER@", program.hex()),
        "apt.conf": _APT_CONF,
    }
    for name in ("first", "apt"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        job_commands.install(folder / name, text.encode())
    links = {folder / "first" / name: bool(shutil.which(name, path=_SYSTEM_PATH)) for name in PACKAGE_MANAGERS}
    links |= {folder / "first/sudo": True, folder / "apt/dpkg": True}
    # Where a job could never be root, `command -v sudo` must not find one.
    links[folder.parent / "sudo"] = settings.sandbox.system_layer or not settings.user.uid
    for link, is_wanted in links.items():
        if not is_wanted:
            link.unlink(missing_ok=True)
        elif not link.is_symlink():
            link.symlink_to(os.path.relpath(folder / "sudo", link.parent))
