from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("agents", "0001_initial")]

    operations = [
        migrations.AddField("task", "min_worker_version", models.PositiveSmallIntegerField(db_default=2)),
        # Version 1 workers keep the tasks that they hold.
        migrations.RunSQL(
            "UPDATE agents_task SET min_worker_version = 1 WHERE lease_token IS NOT NULL", migrations.RunSQL.noop
        ),
        migrations.AddConstraint(
            "task",
            models.CheckConstraint(
                condition=models.Q(min_worker_version=1) | models.Q(lease_token__lt=0) | models.Q(lease_token=None),
                name="task_lease_version",
            ),
        ),
    ]
