# Marks the functions of conda's own conda.sh for export, before it defines them.
__conda_exe() { :; }
__conda_activate() { :; }
__conda_reactivate() { :; }
__conda_hashr() { :; }
export -f __conda_exe __conda_activate __conda_reactivate __conda_hashr
