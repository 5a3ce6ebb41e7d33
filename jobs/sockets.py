"""The WebSocket routes."""

from django.urls import path

from jobs.agents.consumer import AgentConsumer
from jobs.logs.consumer import LogConsumer
from skyweb import protocol

# Named `urlpatterns` so that `reverse(..., urlconf="jobs.sockets")` finds these routes.
urlpatterns = [
    path(protocol.AGENT_SOCKET.lstrip("/"), AgentConsumer.as_asgi()),
    path("ws/jobs/<int:job_id>/logs", LogConsumer.as_asgi(), name="job-log-socket"),
]
