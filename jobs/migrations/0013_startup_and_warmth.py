import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0012_ports"),
        ("pools", "0006_sandboxes"),
    ]

    operations = [
        migrations.AddField(
            model_name="allocation",
            name="ready_at",
            field=models.DateTimeField(blank=True, help_text="When the server heard that it waits to run.", null=True),
        ),
        migrations.AddField(
            model_name="allocation",
            name="startup",
            field=models.JSONField(
                blank=True, default=dict, help_text="The seconds that its worker spent before `run`."
            ),
        ),
        migrations.AddField(
            model_name="task",
            name="outdated_attempt",
            field=models.PositiveIntegerField(
                default=0,
                help_text="The attempt that found its saved environments out of date. Later ones build them anew.",
            ),
        ),
        migrations.AddField(
            model_name="task",
            name="setup_key",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="task",
            name="workdir_key",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="end_reason",
            field=models.CharField(
                blank=True,
                choices=[
                    ("succeeded", "Succeeded"),
                    ("cancelled", "Cancelled"),
                    ("run_failed", "Run Failed"),
                    ("setup_failed", "Setup Failed"),
                    ("out_of_memory", "Out Of Memory"),
                    ("disk_full", "Disk Full"),
                    ("time_limit", "Time Limit"),
                    ("idle_gpus", "Idle Gpus"),
                    ("bad_files", "Bad Files"),
                    ("launch_failed", "Launch Failed"),
                    ("worker_lost", "Worker Lost"),
                    ("evicted", "Evicted"),
                    ("outdated", "Outdated"),
                    ("pool_removed", "Pool Removed"),
                    ("no_machine", "No Machine"),
                    ("internal_error", "Internal Error"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="interruption",
            field=models.CharField(
                blank=True,
                choices=[
                    ("succeeded", "Succeeded"),
                    ("cancelled", "Cancelled"),
                    ("run_failed", "Run Failed"),
                    ("setup_failed", "Setup Failed"),
                    ("out_of_memory", "Out Of Memory"),
                    ("disk_full", "Disk Full"),
                    ("time_limit", "Time Limit"),
                    ("idle_gpus", "Idle Gpus"),
                    ("bad_files", "Bad Files"),
                    ("launch_failed", "Launch Failed"),
                    ("worker_lost", "Worker Lost"),
                    ("evicted", "Evicted"),
                    ("outdated", "Outdated"),
                    ("pool_removed", "Pool Removed"),
                    ("no_machine", "No Machine"),
                    ("internal_error", "Internal Error"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="cancel_reason",
            field=models.CharField(
                blank=True,
                choices=[
                    ("succeeded", "Succeeded"),
                    ("cancelled", "Cancelled"),
                    ("run_failed", "Run Failed"),
                    ("setup_failed", "Setup Failed"),
                    ("out_of_memory", "Out Of Memory"),
                    ("disk_full", "Disk Full"),
                    ("time_limit", "Time Limit"),
                    ("idle_gpus", "Idle Gpus"),
                    ("bad_files", "Bad Files"),
                    ("launch_failed", "Launch Failed"),
                    ("worker_lost", "Worker Lost"),
                    ("evicted", "Evicted"),
                    ("outdated", "Outdated"),
                    ("pool_removed", "Pool Removed"),
                    ("no_machine", "No Machine"),
                    ("internal_error", "Internal Error"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="task",
            name="end_reason",
            field=models.CharField(
                blank=True,
                choices=[
                    ("succeeded", "Succeeded"),
                    ("cancelled", "Cancelled"),
                    ("run_failed", "Run Failed"),
                    ("setup_failed", "Setup Failed"),
                    ("out_of_memory", "Out Of Memory"),
                    ("disk_full", "Disk Full"),
                    ("time_limit", "Time Limit"),
                    ("idle_gpus", "Idle Gpus"),
                    ("bad_files", "Bad Files"),
                    ("launch_failed", "Launch Failed"),
                    ("worker_lost", "Worker Lost"),
                    ("evicted", "Evicted"),
                    ("outdated", "Outdated"),
                    ("pool_removed", "Pool Removed"),
                    ("no_machine", "No Machine"),
                    ("internal_error", "Internal Error"),
                ],
                max_length=20,
            ),
        ),
        migrations.CreateModel(
            name="Warmth",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.BigIntegerField()),
                ("used_at", models.DateTimeField()),
                (
                    "worker",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="pools.worker"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("key", "worker"), name="one_warmth_per_key")],
            },
        ),
    ]
