from typing import Any

from django.db import migrations, models

from skyweb.base.db.json_dedup import unpack


def fill(apps: Any, schema_editor: Any) -> None:
    """The order in which this database gives the names is the one that its jobs ran with."""
    submissions = apps.get_model("jobs", "Submission").objects
    for key in list(submissions.filter(num_jobs__gt=1).values_list("id", flat=True)):
        spec = unpack(submissions.values_list("spec_json", flat=True).get(id=key))
        if names := list(spec.get("array", {}).get("sweep", ())):
            submissions.filter(id=key).update(sweep_order=names)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0003_fill_held_pools")]
    operations = [
        migrations.AddField("submission", "sweep_order", models.JSONField(blank=True, default=list)),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
