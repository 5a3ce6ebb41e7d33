"""Puts uploads into a home that belongs to one test."""

import os
from datetime import timedelta

from django.utils import timezone

from jobs.models import Upload
from jobs.storage.chunks import Scope
from tests.support.outputs import build


def use_own_home(settings, folder):
    """Backups and retention look at the whole home, which other tests share."""
    settings.HOME, settings.UPLOAD_DIR = folder / "home", folder / "uploads"
    for made in (settings.HOME, settings.UPLOAD_DIR, settings.OUTPUT_DIR):
        made.mkdir(exist_ok=True)


def store_upload(owner, files, days_old=10, digest=None):
    scope, used_at = Scope.of_uploads(owner.id), timezone.now() - timedelta(days_old)

    def add(chunk, data):
        scope.store.add(chunk, data)
        os.utime(scope.folder / chunk, (used_at.timestamp(),) * 2)

    root = build(files, add)
    fields = {"snapshot": root, "packed_bytes": 1, "unpacked_bytes": 1, "used_at": used_at}
    return Upload.objects.create(owner=owner, digest=digest or root, **fields)
