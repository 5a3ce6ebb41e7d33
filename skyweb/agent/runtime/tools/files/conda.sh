# The body of the shell function `conda`, which needs no `conda init`. It runs in the script's shell, with its options.
local _program=${BASH_SOURCE[0]%/*}/conda/conda _code _options=$- _status=0
# conda's own conda.sh replaces `conda`, which stays exported. Child shells then need these too.
if ! declare -F __conda_exe >/dev/null; then . "${BASH_SOURCE[0]%/*}/conda-exports.sh"; fi
case ${1-} in
    activate) ;;
    deactivate) [ "${CONDA_PREFIX-}" ] || return 0 ;;
    *)
        "$_program" "$@" || return
        [[ " ${1-} ${2-}" =~ ^( env)?\ (install|update|upgrade|remove|uninstall)( |$) ]] || return 0
        if [ "${CONDA_PREFIX-}" ]; then
            set -- reactivate
        elif [[ -e ${_SKYWEB_BASE-}/conda-meta/skyweb-default && ! ${VIRTUAL_ENV-} ]]; then
            set -- activate base
        else
            return 0
        fi ;;
esac
_code=$(PS1=${PS1-} "$_program" shell.posix "$@") || return
set +u  # Many packages' activation scripts read variables that are not set.
eval "$_code" || _status=$?
[[ $_options != *u* ]] || set -u
hash -r 2>/dev/null || :
return $_status
