"""The WebSocket routes."""

from django.urls import path

from jobs.agents.consumer import AgentConsumer
from jobs.logs.consumer import LogConsumer
from skyweb import protocol

socket_routes = [
    path(protocol.AGENT_SOCKET.lstrip("/"), AgentConsumer.as_asgi()),
    path("ws/jobs/<int:job_id>/logs", LogConsumer.as_asgi()),
]
