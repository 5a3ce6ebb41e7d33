# Read by the shell of a script that names a tool, before ~/.bashrc. `_needs` is what job_tools.py found in the script.

if [[ " $_needs " == *" templates "* && ! -e ~/sky_templates ]]; then
    ln -sfn "$_SKYWEB_TOOLS/sky_templates" ~/sky_templates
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
    if [[ " $_needs " == *" conda-path "* ]] && _root=$(conda skyweb-path); then
        export CONDA_EXE=${CONDA_EXE:-$_root/bin/conda}
        PATH=$_root/condabin:$PATH
    fi
    unset _root
    [ ! -e "$_SKYWEB_BASE/conda-meta/skyweb-default" ] || conda activate base
fi
