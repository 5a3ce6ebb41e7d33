# Has new environments go to the job's base, and keeps the worker's in reach by name. A task's own setting comes first.
if [[ :${CONDA_ENVS_PATH-}: != *:"$_SKYWEB_BASE/envs":* && $_SKYWEB_BASE && ! ${CONDA_ENVS_DIRS-} ]]; then
    if [[ ${_SKYWEB_OWN_CONDA-} && $_SKYWEB_HOME_KIND != real ]]; then
        _root=${_SKYWEB_OWN_CONDA%%:*}
        export CONDA_ENVS_PATH=${CONDA_ENVS_PATH:+$CONDA_ENVS_PATH:}$_SKYWEB_BASE/envs:$_root/envs${_SKYWEB_OWN_CONDA#"$_root"}
        unset _root
    fi
fi
