from django.urls import path, re_path
from django.views.generic import RedirectView

from jobs.notifications import views as notifications_views
from jobs.queue import views as queue_views
from jobs.schedules import views as schedules_views
from jobs.storage import views as storage_views
from jobs.usage import views as usage_views
from jobs.views import actions, job, job_list, launch, overview, pools
from pools.urls import POOL, WORKER

urlpatterns = [
    path("", overview.show),
    path("jobs/", job_list.show),
    path("jobs/cancel/", actions.cancel_jobs),
    path("jobs/retry/", actions.retry_jobs),
    path("jobs/priority/", queue_views.set_priority),
    path("jobs/hold/", queue_views.set_held, {"held": True}),
    path("jobs/release/", queue_views.set_held, {"held": False}),
    path("limits/", queue_views.show_limits),
    re_path(f"{POOL}preemption/$", queue_views.set_preemption),
    path("jobs/<int:job_id>/", job.show),
    path("jobs/A<int:number>/", RedirectView.as_view(url="/jobs/?array=A%(number)s")),
    path("jobs/<int:job_id>/rerun/", launch.show),
    path("jobs/<int:job_id>/outputs/delete/", storage_views.delete_output),
    path("launch/", launch.show),
    path("schedules/", schedules_views.show_all),
    path("schedules/new/", schedules_views.create),
    path("schedules/<int:schedule_id>/", schedules_views.show),
    path("schedules/<int:schedule_id>/pause/", schedules_views.set_paused, {"paused": True}),
    path("schedules/<int:schedule_id>/resume/", schedules_views.set_paused, {"paused": False}),
    path("schedules/<int:schedule_id>/delete/", schedules_views.delete),
    path("destinations/", notifications_views.show_all),
    path("destinations/<name>/test/", notifications_views.send_test),
    path("destinations/<name>/delete/", notifications_views.delete),
    path("usage/", usage_views.show),
    path("usage/price/", usage_views.set_price),
    path("volumes/", storage_views.show),
    re_path(r"^(?P<kind>volumes|storage)/(?P<name>[a-z0-9._-]+)/delete/$", storage_views.delete),
    path("pools/", pools.show_all),
    re_path(f"{POOL}$", pools.show_pool),
    re_path(f"{WORKER}$", pools.show_worker),
]
