import django.db.models.deletion
from django.db import migrations, models


class AllowNullTask(migrations.AlterField):
    """On PostgreSQL, Django would also recreate the foreign key, which scans the ledger while it locks every task."""

    def database_forwards(self, app_label, schema_editor, from_state, to_state):
        if schema_editor.connection.vendor == "postgresql":
            schema_editor.execute("ALTER TABLE llm_calls ALTER task_id DROP NOT NULL")
        else:
            super().database_forwards(app_label, schema_editor, from_state, to_state)

    def database_backwards(self, app_label, schema_editor, from_state, to_state):
        super().database_forwards(app_label, schema_editor, from_state, to_state)


class Migration(migrations.Migration):
    dependencies = [
        ("analytics", "0004_sum_estimated_costs"),
    ]

    operations = [
        migrations.AddField(
            model_name="llmcall",
            name="expires_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        AllowNullTask(
            model_name="llmcall",
            name="task",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.RESTRICT,
                related_name="calls",
                to="agents.task",
            ),
        ),
    ]
