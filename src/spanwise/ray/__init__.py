"""Spanwise on a Ray cluster: stages for Ray Data, and the HTTP API for Ray Serve. See docs/ray.md."""

from spanwise.ray.application import build_app
from spanwise.ray.data import chat, embed, generate, segment
from spanwise.utils.ray_cluster import ray_session

__all__ = ["build_app", "chat", "embed", "generate", "ray_session", "segment"]
