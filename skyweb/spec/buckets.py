"""A bucket in `file_mounts`."""

import posixpath
import re

from skyweb.spec.problems import Report, quote
from skyweb.spec.values import BucketMount
from skyweb.spec.yaml_tree import Node

SCHEMES = {"gcs": "gs", "ibm": "cos", "coreweave": "cw"}  # Any other store's scheme is its name.
_BUCKET = re.compile(r"(\w+://|https://[a-z0-9]+\.blob\.core\.windows\.net/)[\w$][\w.-]*(/.*)?")
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]")
_SIZE, _COUNT, _TIME = r"(?i)\d+(\.\d+)?[bkmgtp]?", r"\d{1,4}", r"(\d+(\.\d+)?(ms|s|m|h|d))+"
_CACHE_VALUES = {"transfers": _COUNT, "vfs_read_chunk_streams": _COUNT}
_CACHE_VALUES |= {"vfs_cache_max_age": _TIME, "vfs_write_back": _TIME}
_EXAMPLES = {_SIZE: "64M", _COUNT: "8", _TIME: "30s"}


def read_url(url: str, destination: str, node: Node, report: Report, mode: str = "COPY") -> BucketMount:
    if url.startswith(("hf:", "volume:")):
        report.uses("other store", node)
    elif not _BUCKET.fullmatch(url) or "://$" in url:
        report.uses("bad bucket", node)
    return BucketMount(url.rstrip("/"), destination, mode)


def read_storage(
    storage: Node, settings: dict[str, str], sources: list[str], destination: str, report: Report
) -> BucketMount:
    """`settings` and `sources` have had their variables replaced."""
    name, mode, listed = settings.get("name", ""), settings.get("mode") or "MOUNT", bool(storage["source"].items)
    if sources and "://" in sources[0] and not listed:
        url, sources = sources[0], []
    else:
        store = settings.get("store") or "s3"
        url = f"{SCHEMES.get(store, store)}://{name if _NAME.fullmatch(name) else ''}"
    if len({posixpath.basename(source.rstrip("/")) for source in sources}) < len(sources):
        report.error(storage["source"], "two of these have the same last name, and would overwrite each other")
    if "$" in mode:
        report.uses("bad bucket", storage["mode"])
    options = {key: node for kind in storage["config"].entries.values() for key, node in kind.entries.items()}
    cache = {}
    for key, node in options.items():
        if key == "hf_mount_args":
            report.uses("other store", node)
        elif key != "read_only" and node.value is not None:
            cache[key], form = str(node.value), _CACHE_VALUES.get(key, _SIZE)
            if not re.fullmatch(form, cache[key]):
                report.error(node, f"{quote(cache[key])} is not valid here; write a value like {_EXAMPLES[form]}")
    stated = options["read_only"].value if "read_only" in options else None
    read_only = settings.get("type", "").endswith("_RO") if stated is None else stated
    url = read_url(url, destination, storage, report).url
    return BucketMount(
        url, destination, mode, read_only, cache, name, tuple(sources), listed, storage.get("persistent", True)
    )
