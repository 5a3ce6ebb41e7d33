import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0003_restores"),
        ("users", "0004_sign_ins_and_deactivations"),
    ]

    operations = [
        migrations.AddField(
            model_name="poolevent",
            name="key",
            field=models.CharField(blank=True, editable=False, max_length=32),
        ),
        migrations.AddField(
            model_name="worker",
            name="agent_notice",
            field=models.TextField(blank=True, help_text="The agent's warning that its machine is being preempted."),
        ),
        migrations.AddField(
            model_name="worker",
            name="agent_notice_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="ends_reported",
            field=models.PositiveBigIntegerField(default=0, editable=False),
        ),
        migrations.AddField(
            model_name="worker",
            name="full_infra",
            field=models.JSONField(blank=True, default=list, help_text="Each infra whose limit the worker waits for."),
        ),
        migrations.AddField(
            model_name="worker",
            name="join_wait_since",
            field=models.DateTimeField(
                blank=True,
                help_text="The join deadline counts from here. It moves while the machine is pending.",
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="offered_abilities",
            field=models.JSONField(blank=True, default=list),
        ),
        migrations.AddField(
            model_name="worker",
            name="start_notice",
            field=models.TextField(blank=True, help_text="What the machine was waiting for before the agent joined."),
        ),
        migrations.AddField(
            model_name="worker",
            name="waiting_for",
            field=models.CharField(
                blank=True,
                choices=[("limit", "Limit"), ("capacity", "Capacity")],
                help_text="Why the machine has not been requested yet.",
                max_length=10,
            ),
        ),
        migrations.AlterField(
            model_name="infra",
            name="options",
            field=models.JSONField(blank=True, help_text="The provider's options; see docs/operations/infra.md."),
        ),
        migrations.AlterField(
            model_name="jointoken",
            name="on_server",
            field=models.BooleanField(
                default=False, help_text="The token is for an agent on the server's own machine."
            ),
        ),
        migrations.AlterField(
            model_name="jointoken",
            name="parent",
            field=models.ForeignKey(
                blank=True,
                help_text="The API token that created this join token. Revoking the API token revokes both.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="join_tokens",
                to="users.token",
            ),
        ),
        migrations.AlterField(
            model_name="pool",
            name="infra",
            field=models.CharField(
                blank=True, help_text="`local` or KIND/NAME. Empty if joined by hand.", max_length=100
            ),
        ),
        migrations.AlterField(
            model_name="pool",
            name="job_id",
            field=models.PositiveBigIntegerField(
                blank=True, help_text="For a job pool: its job, or the first job of its array.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="pool",
            name="size",
            field=models.PositiveIntegerField(default=0, help_text="How many workers the pool should have now."),
        ),
        migrations.AlterField(
            model_name="pool",
            name="stands_for",
            field=models.JSONField(blank=True, default=list, help_text="The clouds and GPU names mapped to the pool."),
        ),
        migrations.AlterField(
            model_name="poolversion",
            name="failures",
            field=models.PositiveIntegerField(default=0, help_text="Workers that have failed since the last success."),
        ),
        migrations.AlterField(
            model_name="volume",
            name="cleanup_job",
            field=models.PositiveBigIntegerField(blank=True, help_text="The job that is deleting its data.", null=True),
        ),
        migrations.AlterField(
            model_name="volume",
            name="error",
            field=models.TextField(blank=True, help_text="Why the volume could not be deleted."),
        ),
        migrations.AlterField(
            model_name="volume",
            name="existing",
            field=models.BooleanField(default=False, help_text="skyweb did not create it, and never deletes its data."),
        ),
        migrations.AlterField(
            model_name="volume",
            name="path",
            field=models.TextField(help_text="The path on the worker. A relative path is inside the worker folder."),
        ),
        migrations.AlterField(
            model_name="worker",
            name="alternative",
            field=models.PositiveIntegerField(
                default=0, help_text="The index of the task's `resources` entry that the offer is for."
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="epoch",
            field=models.PositiveBigIntegerField(
                default=0, help_text="Counts the agent's connections. Reports on an older connection are ignored."
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="evict",
            field=models.BooleanField(default=False, help_text="A user asked to move the running jobs elsewhere."),
        ),
        migrations.AlterField(
            model_name="worker",
            name="held_for",
            field=models.PositiveBigIntegerField(
                blank=True, help_text="The job that has reserved the worker.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="host",
            field=models.CharField(blank=True, help_text="Where the provider placed the machine.", max_length=255),
        ),
        migrations.AlterField(
            model_name="worker",
            name="hourly_cost",
            field=models.FloatField(blank=True, help_text="US dollars, if the machine is rented.", null=True),
        ),
        migrations.AlterField(
            model_name="worker",
            name="infra",
            field=models.CharField(blank=True, help_text="Empty if the worker was joined by hand.", max_length=100),
        ),
        migrations.AlterField(
            model_name="worker",
            name="inherited",
            field=models.BooleanField(
                default=False, help_text="The machine may still serve another copy of this server."
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="launch_failures",
            field=models.PositiveIntegerField(default=0, help_text="How many launches in a row have failed."),
        ),
        migrations.AlterField(
            model_name="worker",
            name="machine_error",
            field=models.TextField(blank=True, help_text="Why the machine could not be created or deleted."),
        ),
        migrations.AlterField(
            model_name="worker",
            name="notice",
            field=models.TextField(
                blank=True, help_text="The provider's explanation of why the machine is about to end."
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="number",
            field=models.PositiveIntegerField(help_text="Counts all the workers that the pool has ever had, from 1."),
        ),
        migrations.AlterField(
            model_name="worker",
            name="offer",
            field=models.JSONField(blank=True, help_text="The offer that the machine was created from.", null=True),
        ),
        migrations.AlterField(
            model_name="worker",
            name="plan",
            field=models.JSONField(
                blank=True, help_text="The provider's own details of the machine, such as GPUs.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="queued",
            field=models.BooleanField(
                default=False,
                help_text="The machine was waiting for room on its cluster, when last listed before the join.",
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="retiring",
            field=models.BooleanField(
                default=False, help_text="Takes no new job, because it is outdated or not needed."
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="retry_at",
            field=models.DateTimeField(blank=True, help_text="When a failed worker is retried or replaced.", null=True),
        ),
        migrations.AlterField(
            model_name="worker",
            name="revision",
            field=models.PositiveBigIntegerField(default=0, help_text="Rises when what the worker should run changes."),
        ),
        migrations.AlterField(
            model_name="worker",
            name="unhealthy",
            field=models.TextField(blank=True, help_text="Why the latest health check failed."),
        ),
        migrations.AlterField(
            model_name="worker",
            name="unreported",
            field=models.BooleanField(
                default=False, help_text="The agent has not yet sent what it ran after the backup."
            ),
        ),
    ]
