"""Makes git work in a job whose upload has a `.git` that points outside it, as in a worktree or a submodule."""

import os
import stat
import zlib
from pathlib import Path

from skyweb.client.files import git, git_packs
from skyweb.client.login import home
from skyweb.sizes import size_text
from skyweb.snapshots import tree
from skyweb.snapshots.tree import File

MAX_BYTES = 256 << 20  # The most that one upload takes from repositories outside it.
_INDEXES = ("index", "sharedindex.")
# Other settings are not copied, since they can hold credentials and paths of this machine.
_SETTINGS = ("core.repositoryformatversion", "core.filemode", "extensions.objectformat")
_FAILS = "so git does not work there in the job"
_FIXES = "Use a git workdir, or list `.git` in .skyignore if the job does not need git."

Sources = dict[str, Path | bytes]


def mend(root: Path, files: list[File], sources: Sources) -> list[str]:
    """Replaces such a `.git` in `files` with its repository, whose files it adds to `sources`. Returns warnings."""
    found = [file for file in files if file.name.endswith((".git", ".git/objects/info/alternates"))]
    pointers = [file for file in found if Path(file.name).name == ".git" and not stat.S_ISDIR(file.mode)]
    warnings = [
        f"{root / file.name} names objects outside the upload, {_FAILS}. Run `git repack -a -d` and delete that file."
        for file in found
        if file.size and file.name.endswith("/alternates")
    ]
    names = {file.name for file in files} if pointers else set()
    borrowed: list[File] = []
    for pointer in sorted(pointers):
        checkout = (root / pointer.name).parent
        if not (repository := git.repository(checkout)):
            warnings.append(f"{root / pointer.name} names a repository that git cannot open, {_FAILS}.")
        elif all(one.is_relative_to(root) and str(one.relative_to(root) / "HEAD") in names for one in repository):
            text = os.fsencode(f"gitdir: {os.path.relpath(repository[0], checkout)}\n")
            if not pointer.link and (root / pointer.name).read_bytes() != text:
                files[files.index(pointer)] = _generated(pointer.name, text, pointer, sources)
        elif problem := _borrow(pointer, checkout, *repository, borrowed, sources):
            warnings.append(f"{checkout} keeps its repository in {repository[1]}, which {problem}, {_FAILS}. {_FIXES}")
        else:
            files.remove(pointer)
    files += borrowed
    return warnings


def _borrow(pointer: File, checkout: Path, own: Path, shared: Path, borrowed: list[File], sources: Sources) -> str:
    """Adds the files of a plain `.git` folder to `borrowed`, or returns why it cannot.

    That folder has only the checkout's own history. The repository's other branches and stashes are not the upload's.
    """
    settings, prefix = git.settings(checkout), pointer.name + "/"
    if any(name.endswith(".promisor") for name in settings) or (shared / "objects/info/alternates").exists():
        return "is partial or borrows objects"
    if sum(file.size for file in borrowed) + git.stored_bytes(checkout) > MAX_BYTES:
        return f"is over the limit of {size_text(MAX_BYTES)}"
    head, refs = git.head(checkout)
    shallow = (shared / "shallow").read_bytes() if (shared / "shallow").exists() else b""
    try:
        packs = git_packs.folders_for(checkout, refs.values(), shallow)
        found = [("objects/pack/", folder, file) for folder in packs for file in tree.scan(folder)]
    except OSError as error:
        return f"cannot be packed in {home()} ({error.strerror})"
    found += [("", own, file) for file in tree.scan(own, lambda name, _: name.startswith(_INDEXES))]
    for parent, folder, file in found:
        if stat.S_ISREG(file.mode) and not file.name.endswith(".lock"):
            borrowed.append(file._replace(name=prefix + parent + file.name))
            sources[borrowed[-1].name] = folder / file.name
    lines = ("[{}]\n\t{} = {}\n".format(*name.split("."), settings[name]) for name in _SETTINGS if name in settings)
    listed = "".join(f"{target} {name}\n" for name, target in refs.items())
    texts = {"HEAD": head, "config": "".join(lines), "packed-refs": listed, "shallow": shallow.decode()}
    borrowed += [_generated(prefix + name, os.fsencode(text), pointer, sources) for name, text in texts.items() if text]
    for name in ("", "/objects", "/objects/pack", "/refs"):
        borrowed.append(pointer._replace(name=pointer.name + name, mode=stat.S_IFDIR | 0o755, size=0, link=""))
    return ""


def _generated(name: str, data: bytes, pointer: File, sources: Sources) -> File:
    sources[name] = data
    # The checksum takes the inode's place, so that the `File` changes whenever the bytes do.
    return File(name, stat.S_IFREG | 0o644, len(data), pointer.mtime_ns, pointer.ctime_ns, zlib.crc32(data))
