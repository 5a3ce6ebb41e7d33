"""The routes of the dashboard's pages about jobs, and of the pool pages that show jobs."""

from django.urls import path, re_path

from jobs.notifications import views as notifications_views
from jobs.outputs import views as output_views
from jobs.queue import limit_views
from jobs.queue import views as queue_views
from jobs.schedules import views as schedules_views
from jobs.storage import views as storage_views
from jobs.usage import views as usage_views
from jobs.views import buttons, job, job_list, launch, overview, pools, retry
from pools.urls import POOL, WORKER

urlpatterns = [
    path("", overview.show, name="overview"),
    path("jobs/", job_list.show, name="jobs"),
    path("jobs/cancel/", buttons.press, {"button": buttons.cancel_jobs}, name="cancel-jobs"),
    path("jobs/retry/", buttons.press_retry, name="retry-jobs"),
    path("jobs/priority/", buttons.press, {"button": buttons.prioritise_jobs}, name="set-priority"),
    path("jobs/hold/", buttons.press, {"button": buttons.hold_jobs}, name="hold-jobs"),
    path("jobs/release/", buttons.press, {"button": buttons.release_jobs}, name="release-jobs"),
    path("limits/", limit_views.show, name="limits"),
    re_path(f"{POOL}preemption/$", queue_views.set_preemption, name="set-preemption"),
    path("jobs/<int:job_id>/", job.show, name="job"),
    path("jobs/A<int:number>/", job_list.redirect_to_array, name="array"),
    path("jobs/<int:job_id>/retry/", retry.show_form, name="retry-job"),
    path("jobs/<int:job_id>/rerun/", launch.show, name="rerun-job"),
    path("jobs/<int:job_id>/outputs/", output_views.show, name="output-files"),
    path("jobs/<int:job_id>/outputs/delete/", output_views.delete_output, name="delete-output"),
    path("launch/", launch.show, name="launch"),
    path("schedules/", schedules_views.show_all, name="schedules"),
    path("schedules/new/", schedules_views.create, name="new-schedule"),
    path("schedules/<int:schedule_id>/", schedules_views.show, name="schedule"),
    path("schedules/<int:schedule_id>/edit/", schedules_views.edit, name="edit-schedule"),
    path("schedules/<int:schedule_id>/pause/", schedules_views.set_paused, {"paused": True}, name="pause-schedule"),
    path("schedules/<int:schedule_id>/resume/", schedules_views.set_paused, {"paused": False}, name="resume-schedule"),
    path("schedules/<int:schedule_id>/delete/", schedules_views.delete, name="delete-schedule"),
    path("destinations/", notifications_views.show_all, name="destinations"),
    path("destinations/<name>/edit/", notifications_views.edit, name="edit-destination"),
    path("destinations/<name>/test/", notifications_views.send_test, name="test-destination"),
    path("destinations/<name>/delete/", notifications_views.delete, name="delete-destination"),
    path("usage/", usage_views.show, name="usage"),
    path("usage/price/", usage_views.set_price, name="set-price"),
    path("volumes/", storage_views.show, name="volumes"),
    re_path(
        r"^(?P<kind>volumes|storage)/(?P<name>[a-z0-9._-]+)/delete/$",
        storage_views.delete,
        name="delete-volume-or-storage",
    ),
    path("pools/", pools.show_all, name="pools"),
    re_path(f"{POOL}$", pools.show_pool, name="pool"),
    re_path(f"{WORKER}$", pools.show_worker, name="worker"),
]
