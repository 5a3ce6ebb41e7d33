from django.urls import path, re_path

from pools import views
from pools.infra import views as infra_views

POOL = r"^pools/(?P<pool>[A-Za-z][A-Za-z0-9._-]*)/"
WORKER = POOL + r"workers/(?P<worker>[A-Za-z0-9._-]+)/"

urlpatterns = [
    path("infra/", infra_views.show),
    path("infra/_add/<slug:kind>/", infra_views.edit),
    path("infra/_map/", infra_views.map_pool),
    path("infra/_foreign/<slug:name>/remove/", infra_views.remove_foreign_machine),
    re_path(r"^infra/(?P<name>[A-Za-z0-9._-]+)/edit/$", infra_views.edit),
    re_path(r"^infra/(?P<name>[A-Za-z0-9._-]+)/check/$", infra_views.check),
    re_path(r"^infra/(?P<name>[A-Za-z0-9._-]+)/remove/$", infra_views.remove),
    # No pool's name starts with an underscore.
    path("pools/_create/", views.create),
    path("pools/_apply/", views.apply),
    re_path(f"{POOL}edit/$", views.apply),
    re_path(f"{POOL}resize/$", views.resize),
    re_path(f"{POOL}down/$", views.bring_down),
    re_path(f"{POOL}join/$", views.invite),
    re_path(f"{POOL}tokens/(?P<token_id>[0-9]{{1,18}})/revoke/$", views.revoke_join_token),
    re_path(f"{WORKER}drain/$", views.drain),
    re_path(f"{WORKER}undrain/$", views.undrain),
    re_path(f"{WORKER}remove/$", views.remove_worker),
]
