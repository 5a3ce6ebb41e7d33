# Read by the shell of a script that names a tool, before ~/.bashrc. `_needs` is what job_tools.py found in the script.

if [[ " $_needs " == *" templates "* && ! -e ~/sky_templates ]]; then
    ln -sfn "$_SKYWEB_TOOLS/sky_templates" ~/sky_templates
fi

# New versions of Ray want one secret on all nodes. The job's token is one, and cannot be recovered from its hash.
if [[ " $_needs " == *" ray "* && $SKYWEB_TOKEN && ! $RAY_AUTH_TOKEN$RAY_AUTH_TOKEN_PATH && ! -e ~/.ray/auth_token ]]; then
    RAY_AUTH_TOKEN=$(echo "ray $SKYWEB_TOKEN" | if type -P sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi)
    export RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN%% *}
fi

# skyweb's programs come first, and call the worker's own if there are any.
[[ " $_needs" == *" uv"* ]] && PATH=$_SKYWEB_TOOLS/uv:$PATH
if [[ " $_needs " == *" uv-path "* ]] && mkdir -p ~/.local/bin; then
    [ -e ~/.local/bin/env ] || echo 'case :$PATH: in *:"$HOME/.local/bin":*) ;; *) export PATH="$HOME/.local/bin:$PATH" ;; esac' >~/.local/bin/env
    [ -e ~/.local/bin/uv ] || ln -sf "$_SKYWEB_TOOLS"/uv/{uv,uvx} ~/.local/bin/
fi

if [[ " $_needs " != *" no-conda "* ]] && [[ " $_needs " == *" conda "* || -d $_SKYWEB_BASE ]]; then
    PATH=$_SKYWEB_TOOLS/conda:$PATH:$_SKYWEB_BASE/bin
    . "$_SKYWEB_TOOLS/conda-exports.sh"
    . "$_SKYWEB_TOOLS/conda-folders.sh"
    if [[ " $_needs " == *" conda-path "* ]] && _root=$(conda skyweb-path $([[ $_needs == *conda-envs* ]] && echo envs)); then
        export CONDA_EXE=${CONDA_EXE:-$_root/bin/conda}
        PATH=$_root/condabin:$PATH
        [[ $_SKYWEB_HOME_KIND != real || -d ~/miniconda3 ]] ||
            echo "[skyweb: the real home has no miniconda3. Write \$(conda info --base) for it.]" >&2
    fi
    _root=$_SKYWEB_BASE
    if [ ! -e "$_root/conda-meta/skyweb-default" ]; then
        :
    elif [[ -e $_root/conda-meta/skyweb-complete && ! -e $_root/conda-meta/state && ! -e $_root/etc/conda/env_vars.d && ! $CONDA_PREFIX ]]; then
        # This is what `conda activate base` does, without the second that it would add to each job of a pool.
        export CONDA_PREFIX=$_root CONDA_SHLVL=1 CONDA_DEFAULT_ENV=base CONDA_EXE=$_root/bin/conda PATH=$_root/bin:$PATH
        for _file in "$_root"/etc/conda/activate.d/*.sh; do . "$_file"; done
    else
        conda activate base
    fi
    unset _root _file
fi
