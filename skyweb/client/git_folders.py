"""Makes git work in a job whose upload has a `.git` that points outside it, as in a worktree or a submodule."""

import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

from skyweb.client import git
from skyweb.sizes import size_text
from skyweb.snapshots import tree
from skyweb.snapshots.tree import File

MAX_BYTES, MAX_FILES = 256 << 20, 20_000  # The most that one upload takes from repositories outside it.
_SHARED = ("objects", "refs", "packed-refs", "shallow", "info")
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


def about_subfolder(root: Path) -> list[str]:
    """Warns if a workdir is part of a checkout. The repository is not sent, since it holds the other folders too."""
    if os.path.lexists(root / ".git") or not git.has_tracked_files(root):
        return []
    return [f"{root} is uploaded without the `.git` of {git.checkout_root(root)}, {_FAILS}. {_FIXES}"]


def _borrow(pointer: File, checkout: Path, own: Path, shared: Path, borrowed: list[File], sources: Sources) -> str:
    """Adds the files of a plain `.git` folder to `borrowed`, or returns why it cannot."""
    settings, prefix = git.settings(checkout), pointer.name + "/"
    is_partial = any(name.endswith(".promisor") for name in settings) or (shared / "objects/info/alternates").exists()
    if is_partial or "extensions.refstorage" in settings:
        return "is partial, borrows objects or uses reftable"
    added: dict[File, Path] = {}
    size = sum(file.size for file in borrowed)
    for file, folder in _repository_files(own, shared):
        added[file._replace(name=prefix + file.name)] = folder / file.name
        if (size := size + file.size) > MAX_BYTES or len(added) + len(borrowed) > MAX_FILES:
            return f"is over the limit of {size_text(MAX_BYTES)} or {MAX_FILES:,} files"
    sources.update({file.name: path for file, path in added.items() if stat.S_ISREG(file.mode)})
    lines = ("[{}]\n\t{} = {}\n".format(*name.split("."), settings[name]) for name in _SETTINGS if name in settings)
    folder_entry = pointer._replace(mode=stat.S_IFDIR | 0o755, size=0, link="")
    borrowed += [*added, _generated(prefix + "config", "".join(lines).encode(), pointer, sources), folder_entry]
    return ""


def _repository_files(own: Path, shared: Path) -> Iterator[tuple[File, Path]]:
    for file in tree.scan(shared, lambda name, _: name.partition("/")[0] in _SHARED and not name.endswith(".lock")):
        yield file, shared
    for file in tree.scan(own, lambda name, _: name in ("HEAD", "index") or name.startswith("sharedindex.")):
        yield file, own


def _generated(name: str, data: bytes, pointer: File, sources: Sources) -> File:
    sources[name] = data
    # The checksum takes the inode's place, so that the `File` changes whenever the bytes do.
    return File(name, stat.S_IFREG | 0o644, len(data), pointer.mtime_ns, pointer.ctime_ns, zlib.crc32(data))
