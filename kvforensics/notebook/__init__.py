"""What the notebooks show. Each function answers one question about a case: a sentence, a picture, and a table."""

from kvforensics.notebook.cache import gpus, hazards, health, raw_kv, reuse, slot
from kvforensics.notebook.exposure import exposures, letters, scope, tenants, text
from kvforensics.notebook.findings import coverage, findings, trigger
from kvforensics.notebook.reports import first_hour, fix, postmortem, redacted_report
from kvforensics.notebook.requests import context, pick_request, request, requests

__all__ = [
    "context",
    "coverage",
    "exposures",
    "findings",
    "first_hour",
    "fix",
    "gpus",
    "hazards",
    "health",
    "letters",
    "pick_request",
    "postmortem",
    "raw_kv",
    "redacted_report",
    "request",
    "requests",
    "reuse",
    "scope",
    "slot",
    "tenants",
    "text",
    "trigger",
]
