"""Rewords help texts. It changes no table."""

import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0004_sweep_order"),
    ]

    operations = [
        migrations.AlterField(
            model_name="allocation",
            name="alternative",
            field=models.PositiveIntegerField(
                default=0, help_text="The position of the chosen alternative in the task's resources."
            ),
        ),
        migrations.AlterField(
            model_name="allocation",
            name="idle_below",
            field=models.FloatField(
                default=0, help_text="GPU use under this percentage counts as idle. 0 turns the check off."
            ),
        ),
        migrations.AlterField(
            model_name="allocation",
            name="lane",
            field=models.PositiveBigIntegerField(
                blank=True, help_text="For a prefetched job, the allocation whose share it takes over.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="event",
            name="actor",
            field=models.CharField(
                blank=True, help_text="The user who made the change. Empty for the scheduler.", max_length=150
            ),
        ),
        migrations.AlterField(
            model_name="inventory",
            name="last_key",
            field=models.PositiveBigIntegerField(
                default=0, help_text="The id of the last job or worker that was recorded."
            ),
        ),
        migrations.AlterField(
            model_name="inventory",
            name="size",
            field=models.BigIntegerField(default=0, help_text="Bytes of recorded data that have not been removed."),
        ),
        migrations.AlterField(
            model_name="job",
            name="held",
            field=models.BooleanField(default=False, help_text="A held job does not start until it is released."),
        ),
        migrations.AlterField(
            model_name="job",
            name="idle_since",
            field=models.DateTimeField(blank=True, help_text="Set while the job is flagged for idle GPUs.", null=True),
        ),
        migrations.AlterField(
            model_name="job",
            name="ran_for",
            field=models.FloatField(default=0, help_text="Seconds of running time in attempts that have ended."),
        ),
        migrations.AlterField(
            model_name="job",
            name="tallied",
            field=models.BooleanField(
                default=False, help_text="The job has ended, and the stored job counts include it."
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="wait_reason",
            field=models.TextField(blank=True, help_text="Why the job waits, when it is not in the queue."),
        ),
        migrations.AlterField(
            model_name="leftover",
            name="ended_at",
            field=models.DateTimeField(blank=True, help_text="Empty while the data may still grow.", null=True),
        ),
        migrations.AlterField(
            model_name="namelist",
            name="names",
            field=models.TextField(help_text="One name on each line."),
        ),
        migrations.AlterField(
            model_name="notification",
            name="due_at",
            field=models.DateTimeField(
                blank=True,
                db_index=True,
                help_text="When to try next. Empty after delivery or the last try.",
                null=True,
            ),
        ),
        migrations.AlterField(
            model_name="notification",
            name="occasion",
            field=models.CharField(help_text="Identifies the event, so that it is sent only once.", max_length=100),
        ),
        migrations.AlterField(
            model_name="price",
            name="hourly",
            field=models.FloatField(blank=True, help_text="US dollars. Empty removes the earlier price.", null=True),
        ),
        migrations.AlterField(
            model_name="price",
            name="per_gpu",
            field=models.BooleanField(default=False, help_text="The price is for each GPU, instead of each worker."),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="active_since",
            field=models.DateTimeField(
                blank=True, help_text="When the schedule was created or last resumed.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="next_at",
            field=models.DateTimeField(
                blank=True, db_index=True, help_text="Empty while the schedule is paused.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="notify",
            field=models.JSONField(blank=True, default=list, help_text="The destinations to notify of a refused run."),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="planned_at",
            field=models.DateTimeField(
                default=django.utils.timezone.now, help_text="When the next run time was computed."
            ),
        ),
        migrations.AlterField(
            model_name="scheduledrun",
            name="target",
            field=models.CharField(blank=True, help_text="The job or array that this run launched.", max_length=20),
        ),
        migrations.AlterField(
            model_name="storage",
            name="cleanup_job",
            field=models.PositiveBigIntegerField(
                blank=True, help_text="The job that is deleting the bucket.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="storage",
            name="error",
            field=models.TextField(blank=True, help_text="Why the bucket could not be deleted."),
        ),
        migrations.AlterField(
            model_name="submission",
            name="fingerprint",
            field=models.CharField(
                blank=True,
                help_text="A hash of the request, to detect an idempotency key that is reused for another.",
                max_length=64,
            ),
        ),
        migrations.AlterField(
            model_name="submission",
            name="git_commit",
            field=models.CharField(
                blank=True,
                help_text="Ends in `-dirty` if the tree had uncommitted changes, or `-unverified` if that is unknown.",
                max_length=100,
            ),
        ),
        migrations.AlterField(
            model_name="submission",
            name="num_jobs",
            field=models.PositiveIntegerField(help_text="The size of the original array. A retry may have fewer jobs."),
        ),
        migrations.AlterField(
            model_name="task",
            name="ran_for",
            field=models.FloatField(default=0, help_text="Seconds of running time in attempts that have ended."),
        ),
        migrations.AlterField(
            model_name="task",
            name="stopping",
            field=models.BooleanField(
                default=False, help_text="The task has been told to stop, and will not run again."
            ),
        ),
        migrations.AlterField(
            model_name="usage",
            name="pool",
            field=models.CharField(help_text="The pool's name, or the infra for a job pool.", max_length=100),
        ),
    ]
