"""Gives stored warnings about infra-dependent keys their key, so that a retry can still update them."""

from typing import Any

from django.db import migrations

# The messages as they were stored. They are copied here because the parser's wording may change.
MESSAGES = {
    "pin": "a cloud, region or zone has no effect unless it is set up or mapped here",
    **{
        f"resources.{key}": f"`{key}` has no effect unless a machine is rented for this file"
        for key in ("instance_type", "max_hourly_cost", "use_spot", "disk_size", "disk_tier", "ports")
    },
    "config.kubernetes": "these settings have no effect unless a pod is made for this file on Kubernetes",
    "config.slurm": "these settings have no effect unless a Slurm job is made for this file",
}


def add_keys(apps: Any, schema_editor: Any) -> None:
    submissions = apps.get_model("jobs", "Submission").objects
    for pk, warnings in list(submissions.filter(warnings__icontains="no effect unless").values_list("id", "warnings")):
        submissions.filter(id=pk).update(warnings=[_with_key(warning) for warning in warnings])


def _with_key(warning: Any) -> Any:
    keys = [key for key, message in MESSAGES.items() if message in warning]
    return {"message": warning, "key": keys[0]} if keys else warning


class Migration(migrations.Migration):
    dependencies = [("jobs", "0005_plain_help_texts")]
    operations = [migrations.RunPython(add_keys, migrations.RunPython.noop)]
