"""The URLs of the dashboard's pages for accounts, workspaces, tokens, secrets and settings."""

from django.urls import path, re_path

from users import views
from users.accounts import views as account_views
from users.secrets import views as secret_views
from users.tokens import views as token_views
from users.workspaces import views as workspace_views

urlpatterns = [
    path("account/", account_views.account, name="account"),
    path("users/", account_views.user_list, name="users"),
    re_path(r"^users/(?P<username>[^/\x00]+)/$", account_views.user_detail, name="user"),
    re_path(r"^users/(?P<username>[^/\x00]+)/remove/$", account_views.remove_user, name="remove-user"),
    re_path(r"^users/(?P<username>[^/\x00]+)/unlock/$", account_views.unlock_user, name="unlock-user"),
    path("workspaces/", workspace_views.workspace_list, name="workspaces"),
    path("workspaces/<slug:name>/", workspace_views.workspace_detail, name="workspace"),
    path("workspaces/<slug:name>/delete/", workspace_views.delete_workspace, name="delete-workspace"),
    path("tokens/", token_views.token_list, name="tokens"),
    path("tokens/<int:token_id>/rotate/", token_views.rotate_token, name="rotate-token"),
    path("tokens/<int:token_id>/revoke/", token_views.revoke_token, name="revoke-token"),
    path("secrets/", secret_views.secret_list, name="secrets"),
    path("secrets/<name>/delete/", secret_views.delete_secret, name="delete-secret"),
    path("settings/", views.show_settings, name="settings"),
]
