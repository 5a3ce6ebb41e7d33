"""Sets aside the rows of uploads and outputs from before snapshots.

No file is read here, because this machine may not have them. `migrate` converts the files after all migrations.
"""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("jobs", "0009_fill_retried_members")]
    operations = [
        migrations.RunSQL(
            [
                """INSERT INTO jobs_oldupload (owner_id, digest, created_at)
                    SELECT owner_id, digest, created_at FROM jobs_upload""",
                "DELETE FROM jobs_upload",
                """INSERT INTO jobs_oldoutput (task_id, manifest, attempt, saved_at)
                    SELECT task_id, manifest, attempt, saved_at FROM jobs_output WHERE saved_at IS NOT NULL""",
            ],
            migrations.RunSQL.noop,
        )
    ]
