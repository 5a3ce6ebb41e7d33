"""Templates and scripts get every URL from a named route."""

import re

import pytest
from django.conf import settings
from django.urls import URLPattern, get_resolver

import jobs.urls
import pools.urls
import users.urls
from pools.models import ForeignMachine

TEMPLATES = sorted((settings.APPS_DIR / "templates").rglob("*.html"))
SCRIPTS = sorted((settings.PACKAGE_DIR / "static" / "skyweb").glob("*.js"))
# A URL attribute must start with a tag, a variable, a query or a fragment. No other attribute may start with a slash.
LITERAL_IN_TEMPLATE = re.compile(r"""(?:href|src|action|url|hx-get|hx-post)=["'](?![{?#]|true)[^"']+|=["']/[^"']*""")
LITERAL_IN_SCRIPT = re.compile(r"""["'`}]/[a-z][\w-]*/""")


def matches(pattern, paths):
    assert paths
    return [(path.name, found) for path in paths for found in pattern.findall(path.read_text())]


def test_no_template_or_script_has_a_literal_path():
    assert matches(LITERAL_IN_TEMPLATE, TEMPLATES) == []
    assert matches(LITERAL_IN_SCRIPT, SCRIPTS) == []


@pytest.mark.parametrize("module", [jobs.urls, pools.urls, users.urls])
def test_every_page_route_has_a_name(module):
    assert [route for route in module.urlpatterns if isinstance(route, URLPattern) and not route.name] == []


def test_every_route_that_a_template_names_exists():
    """`{% url ... as name %}` hides a misspelt name, and a rare branch of a template may never be rendered."""
    root = get_resolver()
    known = {"sso", *root.reverse_dict}  # The route `sso` exists only when single sign-on is configured.
    for namespace, (_, resolver) in root.namespace_dict.items():
        known |= {f"{namespace}:{name}" for name in resolver.reverse_dict}
    used = matches(re.compile(r"""(?:\{% url |route=)["']([^"']+)"""), TEMPLATES)
    assert [(template, name) for template, name in used if name not in known] == []


def test_a_foreign_machine_whose_name_fits_no_route_is_listed_without_a_button(world, client):
    for name in ("skyweb-ab-1", "skyweb-ab copy/2"):
        ForeignMachine.objects.create(infra="ec2/main", name=name)
    client.force_login(world.admin.user)
    page = client.get("/infra/").text
    assert "skyweb-ab copy/2" in page
    assert page.count(">Remove</button>") == page.count("/infra/_foreign/skyweb-ab-1/remove/") == 1
