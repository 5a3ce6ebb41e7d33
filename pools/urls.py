"""The routes of the infra and event pages, and of the forms and buttons that change pools and workers."""

from django.urls import path, re_path

from pools import views
from pools.infra import views as infra_views
from pools.maintenance import views as maintenance_views

POOL = r"^pools/(?P<pool>[A-Za-z][A-Za-z0-9._-]*)/"
WORKER = POOL + r"workers/(?P<worker>[A-Za-z0-9._-]+)/"

urlpatterns = [
    path("infra/", infra_views.show, name="infra"),
    path("infra/_add/<slug:kind>/", infra_views.edit, name="add-infra"),
    path("infra/_map/", infra_views.map_pool, name="map-pool"),
    path("infra/_foreign/<slug:name>/remove/", infra_views.remove_foreign_machine, name="remove-foreign-machine"),
    re_path(r"^infra/(?P<name>[A-Za-z0-9._-]+)/edit/$", infra_views.edit, name="edit-infra"),
    re_path(r"^infra/(?P<name>[A-Za-z0-9._-]+)/check/$", infra_views.check, name="check-infra"),
    re_path(r"^infra/(?P<name>[A-Za-z0-9._-]+)/remove/$", infra_views.remove, name="remove-infra"),
    # A pool's name cannot start with an underscore, so `_create` and `_apply` never collide with a pool's page.
    path("pools/_create/", views.create, name="create-pool"),
    path("pools/_apply/", views.apply, name="apply-pool"),
    re_path(f"{POOL}edit/$", views.apply, name="edit-pool"),
    re_path(f"{POOL}events/$", views.show_events, name="pool-events"),
    re_path(f"{WORKER}events/$", views.show_events, name="worker-events"),
    re_path(f"{POOL}resize/$", views.resize, name="resize-pool"),
    re_path(f"{POOL}rollback/$", views.roll_back, name="roll-back-pool"),
    re_path(f"{POOL}shared-paths/$", views.set_shared_paths, name="set-shared-paths"),
    re_path(f"{POOL}down/$", views.bring_down, name="bring-down-pool"),
    re_path(f"{POOL}join/$", views.join, name="join-pool"),
    re_path(f"{POOL}tokens/(?P<token_id>[0-9]{{1,18}})/revoke/$", views.revoke_join_token, name="revoke-join-token"),
    path("pools/_drain/", maintenance_views.drain, name="drain-all"),
    path("pools/_undrain/", maintenance_views.undrain, name="undrain-all"),
    re_path(f"{POOL}drain/$", maintenance_views.drain, name="drain-pool"),
    re_path(f"{POOL}undrain/$", maintenance_views.undrain, name="undrain-pool"),
    re_path(f"{WORKER}drain/$", maintenance_views.drain, name="drain-worker"),
    re_path(f"{WORKER}undrain/$", maintenance_views.undrain, name="undrain-worker"),
    re_path(f"{WORKER}remove/$", views.remove_worker, name="remove-worker"),
]
