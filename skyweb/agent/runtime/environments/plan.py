"""What the supervisor and the program in the job agree on. They share the folder `environments` of the job's own:

plan.json           a `Plan`
program             a script that runs `in_job`
saved/              the saved folder that `setup` starts from, if any: index.json, and the environments' files
journal             a line for each environment that `setup` began with or created
new/                the folder to save
report              what the job's page should say
"""

from __future__ import annotations

from dataclasses import dataclass, field

FOLDER = "environments"
CREATE = "SKYWEB_CREATE"  # The variable by which conda, uv and Python find `program` during `setup`.
# The folders of the home that the supervisor may mount from the saved folder, so that nothing is copied.
VIRTUALENV, CONDA = ".skyweb-venv", "miniconda3"
MOUNTABLE = (VIRTUALENV, CONDA)
WAITING = ".skyweb-saved"  # In CONDA: its environments that `setup` has yet to create.


@dataclass
class Plan:
    job_folders: list[str]  # The path by which the job knows its folder, and that path without links.
    has_fixed_paths: bool  # Those are the same in every job.
    tested_words: list[str]  # `setup` would notice if one of these became a program.
    declarations: list[str]  # Paths that `setup` gives to installers.
    names: list[str] = field(default_factory=list)  # As from `identity.names`, if there is nothing to start from.
    saved: str = ""  # The path of the folder to start from.
    mounted: list[str] = field(default_factory=list)  # Those of MOUNTABLE that are in place already.
