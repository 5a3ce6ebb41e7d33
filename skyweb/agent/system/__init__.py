"""The agent's access to its machine: the worker folder, processes, cgroups, disks, GPUs and HTTP."""
