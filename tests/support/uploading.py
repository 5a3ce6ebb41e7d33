"""Makes snapshots and uploads of files that are given as {name: text or bytes}."""

import stat

from skyweb.snapshots.builder import Builder, Index
from skyweb.snapshots.tree import File


def snapshot_of(files, add, mtime=1_700_000_000, mode=0o644):
    """Passes the chunks to `add`, and returns the snapshot's digest."""
    data = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    listed = [File(name, stat.S_IFREG | mode, len(content), mtime * 10**9, 0, 0) for name, content in data.items()]
    builder = Builder(listed, Index(), lambda file: False)
    return builder.build(lambda file, offset, length: data[file.name][offset : offset + length], add)


def upload(caller, files, **options):
    from jobs.storage import uploads  # It imports models, which the agent's tests do not set up.

    digest = snapshot_of(files, uploads.own_scope(caller).store.add, **options)
    uploads.publish(caller, digest)
    return digest
