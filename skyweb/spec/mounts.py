"""Reads `workdir` and `file_mounts`: local paths, git repositories, buckets and named storage."""

import posixpath
import re
from dataclasses import replace

from skyweb.spec.keys import STORAGE, STORAGE_CHOICES
from skyweb.spec.limits import MAX_PATH_LENGTH
from skyweb.spec.problems import Problems, quote
from skyweb.spec.text import VARIABLE_NAME
from skyweb.spec.values import BucketMount, GitSource, LocalMount
from skyweb.spec.variables import Variables
from skyweb.spec.yaml_tree import Node

WORKDIR = "~/sky_workdir"
SECRET_IN_PATH = "${name} is a secret, and paths are stored readable; use a plain env"
URL = re.compile(r"([A-Za-z][A-Za-z0-9]*)://")
BUCKET_SCHEMES = ("s3", "gs", "r2", "cos", "oci", "nebius", "cw", "vastdata", "hf")
# Maps a `store` to its URL scheme. Any other store's scheme is the same as its name.
SCHEMES = {"gcs": "gs", "ibm": "cos", "coreweave": "cw"}
_BUCKET = re.compile(r"(\w+://|https://[a-z0-9]+\.blob\.core\.windows\.net/)[\w$][\w.-]*(/.*)?")
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]")
_SIZE, _COUNT, _TIME = r"(?i)\d+(\.\d+)?[bkmgtp]?", r"\d{1,4}", r"(\d+(\.\d+)?(ms|s|m|h|d))+"
_CACHE_VALUES = {"transfers": _COUNT, "vfs_read_chunk_streams": _COUNT}
_CACHE_VALUES |= {"vfs_cache_max_age": _TIME, "vfs_write_back": _TIME}
_EXAMPLES = {_SIZE: "64M", _COUNT: "8", _TIME: "30s"}


def read_workdir(node: Node, variables: Variables, problems: Problems) -> str | None:
    """The workdir's path on the client's machine, or None if the workdir is unset or is a git repository."""
    if isinstance(node.value, dict):
        return None
    path = node.value and substitute(node.value, node, variables, problems)
    if path and URL.match(path):
        problems.error(node, "must be a local folder, not a URL")
    return path


def read_git(node: Node, variables: Variables, problems: Problems) -> GitSource | None:
    if not isinstance(node.value, dict):
        return None
    url, ref = (substitute(node.get(key, ""), node[key], variables, problems, True).strip() for key in ("url", "ref"))
    if not node["url"].text:
        problems.error(node, "needs a `url`; for a local folder write `workdir: PATH`")
    elif re.match(r"\w+://[^/]*:[^/]*@", url):
        problems.error(node["url"], "holds a password, and is stored readable; use the secret GIT_TOKEN")
    elif not re.fullmatch(r"(https?|ssh|git|file)://\S+|\w[\w.@-]*:[^:\s]\S*", url):
        problems.error(node["url"], "is not a repository's address; write https://HOST/PATH or git@HOST:PATH")
    if not re.fullmatch(r"(?![-+])[^\s:~^?*\[\\]*", ref):
        problems.error(node["ref"], "is not a branch, a tag or a commit")
    return GitSource(url, ref)


def read_secret_files(variables: Variables, problems: Problems) -> dict[str, str]:
    """For each secret that has a `mount_path`, maps that path in the job to the secret's variable name."""
    return {read_destination(node.value, node, problems): name for name, node in variables.mount_paths.items()}


def read_mounts(
    mounts: Node, workdir: bool, variables: Variables, problems: Problems
) -> tuple[tuple[LocalMount, ...], tuple[BucketMount, ...]]:
    found: dict[str, LocalMount] = {}
    buckets: dict[str, BucketMount] = {}
    for written, node in mounts.entries.items():
        destination = read_destination(substitute(written, node, variables, problems), node, problems)
        if destination == WORKDIR and workdir:
            problems.error(node, "is where the workdir goes; mount this in a folder inside it")
        if destination in found or destination in buckets:
            problems.error(node, f"{quote(destination)} is the destination of two mounts; keep one")
        if isinstance(node.value, dict):
            buckets[destination] = _read_storage(node, destination, variables, problems)
        elif node.value:
            source = substitute(node.value, node, variables, problems)
            if url := URL.match(source):
                if url[1] not in BUCKET_SCHEMES and ".blob.core.windows.net" not in source:
                    problems.error(node, "only a bucket's URL can be a source; download this one in `setup`")
                buckets[destination] = _read_bucket_url(source, destination, node, problems)
                continue
            if source.endswith("/"):
                problems.error(node, "the source ends in a slash; remove it")
            found[destination] = LocalMount(source, destination)
    return tuple(found.values()), tuple(buckets.values())


def read_destination(path: str, node: Node, problems: Problems) -> str:
    """Checks a mount's destination, and returns it as an absolute path or as `~/PATH`."""
    if URL.match(path):
        problems.error(node, "a destination cannot be a URL; write `DESTINATION: SOURCE`")
    # A bucket given as a mapping may have a trailing slash, because existing task files mount buckets at `/data/`.
    elif path.endswith("/") and not isinstance(node.value, dict):
        problems.error(node, "the destination ends in a slash; remove it")
    if path.startswith("/"):
        path = posixpath.normpath("/" + path.lstrip("/"))
        if re.fullmatch("/|/dev|/(proc|sys)(/.*)?", path):
            problems.error(node, "this destination belongs to the system; choose a folder such as /data")
        return path
    in_home = posixpath.normpath("." + path[1:] if path.startswith("~/") else f"sky_workdir/{path}")
    if in_home.split("/")[0] in (".", "..") or re.match("~(?!/)", path):
        problems.error(node, "the destination must be inside the job's home; write ~/NAME, or a path in the workdir")
    return f"~/{in_home}"


def _read_storage(storage: Node, destination: str, variables: Variables, problems: Problems) -> BucketMount:
    settings = {}
    for key in ("name", "source", *STORAGE_CHOICES):
        node = storage[key]
        if isinstance(node.value, str):
            text = substitute(node.value, node, variables, problems, may_be_empty=True)
            settings[key] = text
            if key in STORAGE_CHOICES and text and "$" not in text:
                settings[key] = STORAGE[key].check(replace(node, value=text, text=text), problems).value or ""
    mode = settings.get("mode") or "MOUNT"
    if settings.get("name") and URL.match(settings.get("source", "")):
        problems.error(storage["name"], "cannot be combined with a bucket's URL as the source; remove it")
    config = storage["config"]
    required_modes = [
        (storage["type"], "MOUNT_CACHED"),
        (config["mount_cached"], "MOUNT_CACHED"),
        (config["mount"], "MOUNT"),
    ]
    for node, needed in required_modes:
        if node.value and mode != needed and "$" not in mode:
            problems.error(node, f"needs `mode: {needed}`")
    sources = [substitute(node.value, node, variables, problems) for node in storage["source"].items if node.value]
    sources += [settings["source"]] if settings.get("source") else []
    return _storage_mount(storage, settings, sources, destination, problems)


def _read_bucket_url(url: str, destination: str, node: Node, problems: Problems) -> BucketMount:
    if url.startswith(("hf:", "volume:")):
        problems.check_support("other store", node)
    elif not _BUCKET.fullmatch(url) or "://$" in url:
        problems.check_support("bad bucket", node)
    return BucketMount(url.rstrip("/"), destination, "COPY")


def _storage_mount(
    storage: Node, settings: dict[str, str], sources: list[str], destination: str, problems: Problems
) -> BucketMount:
    """Builds the mount for a `file_mounts` value that is a mapping.

    `settings` holds its text values and `sources` its `source` paths, both with variables already substituted.
    """
    name, mode, listed = settings.get("name", ""), settings.get("mode") or "MOUNT", bool(storage["source"].items)
    if sources and "://" in sources[0] and not listed:
        url, sources = sources[0], []
    else:
        store = settings.get("store") or "s3"
        url = f"{SCHEMES.get(store, store)}://{name if _NAME.fullmatch(name) else ''}"
    if len({posixpath.basename(source.rstrip("/")) for source in sources}) < len(sources):
        problems.error(storage["source"], "two of these have the same base name, and would overwrite each other")
    if "$" in mode:
        problems.check_support("bad bucket", storage["mode"])
    options = {key: node for kind in storage["config"].entries.values() for key, node in kind.entries.items()}
    cache = {}
    for key, node in options.items():
        if key == "hf_mount_args":
            problems.check_support("other store", node)
        elif key != "read_only" and node.value is not None:
            cache[key], form = str(node.value), _CACHE_VALUES.get(key, _SIZE)
            if not re.fullmatch(form, cache[key]):
                problems.error(node, f"{quote(cache[key])} is not valid here; write a value like {_EXAMPLES[form]}")
    stated = options["read_only"].value if "read_only" in options else None
    read_only = settings.get("type", "").endswith("_RO") if stated is None else stated
    url = _read_bucket_url(url, destination, storage, problems).url
    return BucketMount(
        url, destination, mode, read_only, cache, name, tuple(sources), listed, storage.get("persistent", True)
    )


def substitute(text: str, node: Node, variables: Variables, problems: Problems, may_be_empty: bool = False) -> str:
    """Replaces `$NAME` and `${NAME}` in a path with the task's envs. An unknown variable stays as written."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name in variables.secrets:
            problems.error(node, SECRET_IN_PATH.format(name=name))
        elif name in variables.swept:
            problems.error(node, f"${name} is swept, but a sweep's jobs share one upload; choose the path in `run`")
        else:
            return variables.envs.get(name, match[0])[: MAX_PATH_LENGTH + 1]
        return match[0]

    path = re.sub(rf"\$(?:\{{({VARIABLE_NAME})\}}|({VARIABLE_NAME}))", value, text)
    if len(path) > MAX_PATH_LENGTH or not (path or may_be_empty):
        problems.error(node, f"with its variables replaced, this must have 1 to {MAX_PATH_LENGTH:,} characters")
        return text
    problems.count_expansion(node, len(path))
    return path
