"""The URLs for signing in and out, including those that replace Django admin's own."""

from django.conf import settings
from django.urls import include, path, re_path
from django.views.generic import RedirectView

from users.signin import api_links, views

urlpatterns = [
    path("login/", views.sign_in, name="login"),
    path("login/link/<secret>/", views.sign_in_by_link, name="login-link"),
    re_path(r"^login/cli/(?P<digest>[0-9a-f]{64})/$", views.approve_command_line, name="approve-login"),
    path("open/", api_links.open_link, name="open-link"),
    path("logout/", views.sign_out, name="logout"),
    path("admin/login/", views.admin_sign_in, name="admin-login"),
    path("admin/logout/", views.sign_out, name="admin-logout"),
    # Django admin's password form is neither throttled nor audited, so redirect to the account page's form.
    path("admin/password_change/", RedirectView.as_view(pattern_name="account"), name="admin-password-change"),
    *([path("login/sso/", include("users.signin.oidc"))] if settings.OIDC else []),
]
