"""Finding and listing plugins, their apps' access rules, and what a broken plugin does."""

import json
import sys
from types import SimpleNamespace

import pytest
from django.contrib.auth.decorators import login_not_required
from django.http import HttpResponse
from django.urls import include, path

from skyweb.base import plugins
from skyweb.ops import plugin_apps
from skyweb.ops.plugins import installed
from tests.support.harness import BIN
from users.models import Role

COMMIT = "0123abc" * 5 + "01234"
APP = "from skyweb.base.plugins import App\nclass Lab(App): name = 'lab'"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(name, entry_points, version="1.0", origin=None, source=""):
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(entry_points)
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin))
        (tmp_path / "acme.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        plugins.discover.cache_clear()

    yield write
    plugins.discover.cache_clear()
    sys.modules.pop("acme", None)


def test_a_checkout_finds_its_own_whatever_is_installed(install):
    install("skyweb", "[skyweb.providers]\nssh = moved.away:Ssh\nretired = gone:Gone")
    assert sorted(plugins.discover("provider")) == ["aws", "kubernetes", "local", "slurm", "ssh"]
    assert all(plugins.load(kind, name) for kind in plugins.KINDS for name in plugins.discover(kind))


@pytest.mark.parametrize(
    ("line", "source", "said"),
    [
        ("it = acme:It", "import absent", "ModuleNotFoundError: No module named 'absent'. Update or remove it."),
        ("it = acme:It", "raise SystemExit(3)", "The provider it of acme (acme:It) cannot be loaded: SystemExit: 3."),
        ("it = acme:It", "It = 1", "it is not a subclass of pools.providers.base.Provider"),
        ("it = pools.providers.base:Provider", "", "it lacks check, create, machines and remove"),
        ("My-Cloud = acme:It", "", "a name has up to 20 small letters"),
        ("ssh = acme:It", "", "acme and skyweb each have a provider named ssh. Uninstall one."),
    ],
)
def test_a_broken_plugin_is_listed_with_its_fault_for_admins(world, install, line, source, said):
    install("acme", f"[skyweb.providers]\n{line}", source=source)
    errors = {(one.package, one.name): one.error for one in installed(world.admin)}
    assert said in errors["acme", line.split()[0]] and errors["skyweb", "slurm"] is None
    assert {one.error for one in installed(world.user("guest", Role.VIEWER))} == {None}


def test_each_is_listed_with_its_version_and_commit(world, install):
    install("cloned", "[skyweb.policies]\na = json:dumps", origin={"url": "x", "vcs_info": {"commit_id": COMMIT}})
    install("stamped", "[skyweb.policies]\nb = json:dumps", version="2.1+g0123abc.d20260101")
    install("plain", "[skyweb.policies]\nc = json:dumps", origin={"url": "file:///nowhere", "dir_info": {}})
    assert [(one.name, one.version, one.commit) for one in installed(world.admin) if one.kind == "policy"] == [
        ("a", "1.0", COMMIT),
        ("b", "2.1+g0123abc.d20260101", "0123abc"),
        ("c", "1.0", None),
    ]


def test_an_apps_page_opens_only_by_its_rule(world, client, settings, monkeypatch):
    view = login_not_required(lambda request, **_: HttpResponse("in"))
    rules = {"GET /plugins/lab/": lambda caller: caller.is_admin, "GET /plugins/lab/<int:n>/": lambda caller: True}
    app = SimpleNamespace(label="lab", link="Lab", script="lab.js", access=rules)
    pages = [path(route, view) for route in ("", "<int:n>/", "forgotten/")]
    routes = [path("plugins/lab/", include(pages)), path("", include("skyweb.urls"))]
    monkeypatch.setattr(plugin_apps, "_apps", lambda: [app])
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": routes})
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "skyweb.ops.plugin_apps.Guard"]

    def statuses(user):
        if user:
            client.force_login(user, "django.contrib.auth.backends.ModelBackend")
        asked = [("GET", ""), ("HEAD", "7/"), ("POST", "7/"), ("GET", "forgotten/")]
        linked = plugin_apps.context(SimpleNamespace(user=user))["plugin_apps"] == [app]
        return *(client.generic(method, f"/plugins/lab/{rest}").status_code for method, rest in asked), linked

    assert statuses(None) == (401, 401, 401, 401, False)
    assert statuses(world.user("ada").user) == (403, 200, 403, 403, False)
    assert statuses(world.admin.user) == (200, 200, 403, 403, True)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["models", "urls"])
def test_up_does_not_start_with_a_broken_app(deployment, install, tmp_path, part):
    install("acme", "[skyweb.apps]\nlab = acme:Lab", source=APP)
    (tmp_path / "lab").mkdir()
    (tmp_path / f"lab/{part}.py").write_text("import absent")
    result = deployment.cli("up", "--port=0", env={"PYTHONPATH": str(tmp_path), "SKYWEB_PLUGIN_APPS": "Lab"})
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: The app lab (lab.{part}) cannot be loaded: ModuleNotFoundError")


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "said"), [("PLUGIN_APPS", "(lab.urls) cannot"), ("ADMIN_POLICY", "No policy")])
def test_daphne_does_not_start_with_a_broken_plugin_and_the_doctor_says_so(
    deployment, install, tmp_path, setting, said
):
    install("acme", "[skyweb.apps]\nlab = acme:Lab", source=APP)
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/urls.py").write_text("import absent")
    deployment.env |= {"PYTHONPATH": str(tmp_path), f"SKYWEB_{setting}": "lab"}
    web = deployment.spawn("web", BIN / "daphne", "-p", deployment.port, "skyweb.asgi:application")
    assert web.wait(90) == 1 and said in deployment.output("web")
    assert said in deployment.cli("doctor", "-o", "json").stdout
