"""`workdir` and `file_mounts`."""

import posixpath
import re
from dataclasses import replace

from skyweb.spec.keys import STORAGE, STORAGE_CHOICES
from skyweb.spec.limits import MAX_PATH_LENGTH
from skyweb.spec.problems import Report, quote
from skyweb.spec.text import VARIABLE_NAME
from skyweb.spec.values import BucketMount, GitSource, LocalMount
from skyweb.spec.variables import Variables
from skyweb.spec.yaml_tree import Node

WORKDIR = "~/sky_workdir"
URL = re.compile(r"([A-Za-z][A-Za-z0-9]*)://")
BUCKET_SCHEMES = ("s3", "gs", "r2", "cos", "oci", "nebius", "cw", "vastdata", "hf")
SCHEMES = {"gcs": "gs", "ibm": "cos", "coreweave": "cw"}  # Any other store's scheme is its name.
_BUCKET = re.compile(r"(\w+://|https://[a-z0-9]+\.blob\.core\.windows\.net/)[\w$][\w.-]*(/.*)?")
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]")
_SIZE, _COUNT, _TIME = r"(?i)\d+(\.\d+)?[bkmgtp]?", r"\d{1,4}", r"(\d+(\.\d+)?(ms|s|m|h|d))+"
_CACHE_VALUES = {"transfers": _COUNT, "vfs_read_chunk_streams": _COUNT}
_CACHE_VALUES |= {"vfs_cache_max_age": _TIME, "vfs_write_back": _TIME}
_EXAMPLES = {_SIZE: "64M", _COUNT: "8", _TIME: "30s"}


def read_workdir(node: Node, variables: Variables, report: Report) -> str | None:
    if isinstance(node.value, dict):
        return None
    path = node.value and substitute(node.value, node, variables, report)
    if path and URL.match(path):
        report.error(node, "must be a local folder, not a URL")
    return path


def read_git(node: Node, variables: Variables, report: Report) -> GitSource | None:
    if not isinstance(node.value, dict):
        return None
    url, ref = (substitute(node.get(key, ""), node[key], variables, report, True).strip() for key in ("url", "ref"))
    if not node["url"].text:
        report.error(node, "needs a `url`; for a local folder write `workdir: PATH`")
    elif re.match(r"\w+://[^/]*:[^/]*@", url):
        report.error(node["url"], "holds a password, and is stored readable; use the secret GIT_TOKEN")
    elif not re.fullmatch(r"(https?|ssh|git|file)://\S+|\w[\w.@-]*:[^:\s]\S*", url):
        report.error(node["url"], "is not a repository's address; write https://HOST/PATH or git@HOST:PATH")
    if not re.fullmatch(r"(?![-+])[^\s:~^?*\[\\]*", ref):
        report.error(node["ref"], "is not a branch, a tag or a commit")
    return GitSource(url, ref)


def read_secret_files(variables: Variables, report: Report) -> dict[str, str]:
    return {read_destination(node.value, node, report): name for name, node in variables.mount_paths.items()}


def read_mounts(
    mounts: Node, workdir: bool, variables: Variables, report: Report
) -> tuple[tuple[LocalMount, ...], tuple[BucketMount, ...]]:
    found: dict[str, LocalMount] = {}
    buckets: dict[str, BucketMount] = {}
    for written, node in mounts.entries.items():
        destination = read_destination(substitute(written, node, variables, report), node, report)
        if destination == WORKDIR and workdir:
            report.error(node, "is where the workdir goes; mount this in a folder inside it")
        if destination in found or destination in buckets:
            report.error(node, f"{quote(destination)} is the destination of two mounts; keep one")
        if isinstance(node.value, dict):
            buckets[destination] = _read_storage(node, destination, variables, report)
        elif node.value:
            source = substitute(node.value, node, variables, report)
            if url := URL.match(source):
                if url[1] not in BUCKET_SCHEMES and ".blob.core.windows.net" not in source:
                    report.error(node, "only a bucket's URL can be a source; download this one in `setup`")
                buckets[destination] = _read_bucket_url(source, destination, node, report)
                continue
            if source.endswith("/"):
                report.error(node, "the source ends in a slash; remove it")
            found[destination] = LocalMount(source, destination)
    return tuple(found.values()), tuple(buckets.values())


def read_destination(path: str, node: Node, report: Report) -> str:
    if URL.match(path):
        report.error(node, "a destination cannot be a URL; write `DESTINATION: SOURCE`")
    elif path.endswith("/") and not isinstance(node.value, dict):  # Published files do mount buckets at `/data/`.
        report.error(node, "the destination ends in a slash; remove it")
    if path.startswith("/"):
        path = posixpath.normpath("/" + path.lstrip("/"))
        if re.fullmatch("/|/dev|/(proc|sys)(/.*)?", path):
            report.error(node, "this destination belongs to the system; choose a folder such as /data")
        return path
    in_home = posixpath.normpath("." + path[1:] if path.startswith("~/") else f"sky_workdir/{path}")
    if in_home.split("/")[0] in (".", "..") or re.match("~(?!/)", path):
        report.error(node, "the destination must be inside the job's home; write ~/NAME, or a path in the workdir")
    return f"~/{in_home}"


def _read_storage(storage: Node, destination: str, variables: Variables, report: Report) -> BucketMount:
    settings = {}
    for key in ("name", "source", *STORAGE_CHOICES):
        node = storage[key]
        if isinstance(node.value, str):
            text = substitute(node.value, node, variables, report, may_be_empty=True)
            settings[key] = text
            if key in STORAGE_CHOICES and text and "$" not in text:
                settings[key] = STORAGE[key].check(replace(node, value=text, text=text), report).value or ""
    mode = settings.get("mode") or "MOUNT"
    if settings.get("name") and URL.match(settings.get("source", "")):
        report.error(storage["name"], "cannot be combined with a bucket's URL as the source; remove it")
    config = storage["config"]
    needs = [(storage["type"], "MOUNT_CACHED"), (config["mount_cached"], "MOUNT_CACHED"), (config["mount"], "MOUNT")]
    for node, needed in needs:
        if node.value and mode != needed and "$" not in mode:
            report.error(node, f"needs `mode: {needed}`")
    sources = [substitute(node.value, node, variables, report) for node in storage["source"].items if node.value]
    sources += [settings["source"]] if settings.get("source") else []
    return _storage_mount(storage, settings, sources, destination, report)


def _read_bucket_url(url: str, destination: str, node: Node, report: Report, mode: str = "COPY") -> BucketMount:
    if url.startswith(("hf:", "volume:")):
        report.uses("other store", node)
    elif not _BUCKET.fullmatch(url) or "://$" in url:
        report.uses("bad bucket", node)
    return BucketMount(url.rstrip("/"), destination, mode)


def _storage_mount(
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
    url = _read_bucket_url(url, destination, storage, report).url
    return BucketMount(
        url, destination, mode, read_only, cache, name, tuple(sources), listed, storage.get("persistent", True)
    )


def substitute(text: str, node: Node, variables: Variables, report: Report, may_be_empty: bool = False) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name in variables.secrets:
            report.error(node, f"${name} is a secret, and paths are stored readable; use a plain env")
        elif name in variables.swept:
            report.error(node, f"${name} is swept, but a sweep's jobs share one upload; choose the path in `run`")
        else:
            return variables.envs.get(name, match[0])[: MAX_PATH_LENGTH + 1]
        return match[0]

    path = re.sub(rf"\$(?:\{{({VARIABLE_NAME})\}}|({VARIABLE_NAME}))", value, text)
    if len(path) > MAX_PATH_LENGTH or not (path or may_be_empty):
        report.error(node, f"with its variables replaced, this must have 1 to {MAX_PATH_LENGTH:,} characters")
        return text
    report.expands(node, len(path))
    return path
