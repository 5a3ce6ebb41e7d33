# Has new environments go to the job's base, and keeps the worker's in reach by name. A task's own setting comes first.
if [[ $_SKYWEB_OWN_CONDA && $_SKYWEB_HOME_KIND != real && ! $CONDA_ENVS_DIRS && $CONDA_ENVS_PATH != *"$_SKYWEB_BASE/envs"* ]]; then
    _root=${_SKYWEB_OWN_CONDA%%:*}
    export CONDA_ENVS_PATH=${CONDA_ENVS_PATH:+$CONDA_ENVS_PATH:}$_SKYWEB_BASE/envs:$_root/envs${_SKYWEB_OWN_CONDA#"$_root"}
    unset _root
fi
