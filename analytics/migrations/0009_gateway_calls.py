from django.db import migrations, models

import agents.models.users


class Migration(migrations.Migration):
    dependencies = [
        ("agents", "0011_task_documents"),
        ("analytics", "0008_user_totals"),
        ("tenants", "0002_user_daily_cap"),
    ]

    operations = [
        migrations.AddField(
            model_name="llmcall",
            name="prefix_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="llmcall",
            name="request_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=100),
        ),
        migrations.AddField(
            model_name="llmcall",
            name="turn_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="llmcall",
            name="end_user",
            field=models.CharField(
                blank=True,
                db_column="end_user",
                db_default="",
                default="",
                max_length=256,
                validators=[agents.models.users.validate_user],
            ),
        ),
        migrations.AlterField(
            model_name="agentmisstotal",
            name="cause",
            field=models.CharField(
                choices=[
                    ("first_use", "First use"),
                    ("expired", "Expired"),
                    ("instructions_changed", "Instructions changed"),
                    ("brand_changed", "Brand guidance changed"),
                    ("reference_changed", "Business reference changed"),
                    ("tools_changed", "Tool set changed"),
                    ("client_prompt_changed", "Client's system prompt changed"),
                    ("client_tools_changed", "Client's tools changed"),
                    ("client_history_changed", "Client's history changed"),
                    ("fallback", "Fallback to another model"),
                    ("key_changed", "Provider key changed"),
                    ("compaction", "Compaction"),
                    ("too_short", "Prefix too short"),
                    ("caching_off", "Caching off"),
                    ("unexplained", "Unexplained"),
                ],
                max_length=30,
            ),
        ),
        migrations.AlterField(
            model_name="cachemiss",
            name="cause",
            field=models.CharField(
                choices=[
                    ("first_use", "First use"),
                    ("expired", "Expired"),
                    ("instructions_changed", "Instructions changed"),
                    ("brand_changed", "Brand guidance changed"),
                    ("reference_changed", "Business reference changed"),
                    ("tools_changed", "Tool set changed"),
                    ("client_prompt_changed", "Client's system prompt changed"),
                    ("client_tools_changed", "Client's tools changed"),
                    ("client_history_changed", "Client's history changed"),
                    ("fallback", "Fallback to another model"),
                    ("key_changed", "Provider key changed"),
                    ("compaction", "Compaction"),
                    ("too_short", "Prefix too short"),
                    ("caching_off", "Caching off"),
                    ("unexplained", "Unexplained"),
                ],
                max_length=30,
            ),
        ),
        migrations.AlterField(
            model_name="daymisstotal",
            name="cause",
            field=models.CharField(
                choices=[
                    ("first_use", "First use"),
                    ("expired", "Expired"),
                    ("instructions_changed", "Instructions changed"),
                    ("brand_changed", "Brand guidance changed"),
                    ("reference_changed", "Business reference changed"),
                    ("tools_changed", "Tool set changed"),
                    ("client_prompt_changed", "Client's system prompt changed"),
                    ("client_tools_changed", "Client's tools changed"),
                    ("client_history_changed", "Client's history changed"),
                    ("fallback", "Fallback to another model"),
                    ("key_changed", "Provider key changed"),
                    ("compaction", "Compaction"),
                    ("too_short", "Prefix too short"),
                    ("caching_off", "Caching off"),
                    ("unexplained", "Unexplained"),
                ],
                max_length=30,
            ),
        ),
        migrations.AddIndex(
            model_name="llmcall",
            index=models.Index(
                condition=models.Q(("end_user", ""), _negated=True), fields=["tenant", "end_user"], name="call_by_user"
            ),
        ),
        migrations.AddIndex(
            model_name="llmcall",
            index=models.Index(
                condition=models.Q(("request_id", ""), _negated=True), fields=["request_id"], name="call_by_request"
            ),
        ),
        migrations.AddIndex(
            model_name="llmcall",
            index=models.Index(
                condition=models.Q(("prefix_key__isnull", False)),
                fields=["prefix_key", "agent", "model", "created_at"],
                name="call_by_prefix",
            ),
        ),
        migrations.AddIndex(
            model_name="llmcall",
            index=models.Index(
                condition=models.Q(("turn_key__isnull", False)),
                fields=["turn_key", "agent", "created_at"],
                name="call_by_turn",
            ),
        ),
    ]
