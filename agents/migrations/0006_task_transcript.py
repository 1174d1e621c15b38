"""Apart from the previous migration, because running workers lock an organisation before its tasks."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("agents", "0005_shared_history_and_restores")]

    operations = [
        migrations.AddField(
            model_name="task",
            name="transcript_length",
            field=models.PositiveIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="task",
            name="transcript",
            field=models.ForeignKey(
                blank=True,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to="agents.transcript",
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=models.Index(
                condition=models.Q(("transcript__isnull", False)), fields=["transcript"], name="task_by_transcript"
            ),
        ),
    ]
