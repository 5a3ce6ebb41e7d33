"""Repairs the accounts that were made for names such as `Hà` in a proxy's header, so that their users still get them.

The last byte of `à` was taken for a space, which left `HÃ`. A name in capitals, such as `CAUÃ`, really ends that way.
"""

from typing import Any

from django.db import migrations


def repair(apps: Any, editor: Any) -> None:
    users = apps.get_model("users", "User").objects
    for user in users.filter(username__endswith="Ã", password__startswith="!", is_service=False):
        stem = user.username[:-1]
        is_damaged = stem.isascii() and (len(stem) == 1 or not stem.isupper())
        if is_damaged and not users.filter(folded_name=f"{stem.lower()}à").exists():
            users.filter(id=user.id).update(username=f"{stem}à", folded_name=f"{stem.lower()}à")


class Migration(migrations.Migration):
    dependencies = [("users", "0006_secret_created_at")]
    operations = [migrations.RunPython(repair, migrations.RunPython.noop)]
