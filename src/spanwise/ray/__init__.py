"""Spanwise on a Ray cluster: stages for Ray Data, and the HTTP API for Ray Serve. See docs/ray.md."""

from spanwise.core.cluster import ray_session
from spanwise.ray.application import build_app
from spanwise.ray.data import chat, embed, generate, segment

__all__ = ["build_app", "chat", "embed", "generate", "ray_session", "segment"]
