import uuid

import django.core.validators
import django.db.models.deletion
from django.db import migrations, models

import common.encryption
import common.validators
import routing.credential_validation


class Migration(migrations.Migration):
    dependencies = [
        ("routing", "0003_cooldown_tenants_and_probes"),
        ("tenants", "0003_provider_credentials"),
    ]

    operations = [
        migrations.CreateModel(
            name="CredentialRevision",
            fields=[
                ("owner", models.CharField(max_length=36, primary_key=True, serialize=False)),
                ("number", models.BigIntegerField(db_index=True, default=0)),
            ],
        ),
        migrations.CreateModel(
            name="ProviderCredential",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False)),
                ("provider", models.CharField(max_length=50, validators=[common.validators.validate_provider_name])),
                (
                    "name",
                    models.CharField(
                        blank=True, help_text="A label that tells a provider's keys apart.", max_length=100
                    ),
                ),
                (
                    "api_key",
                    common.encryption.EncryptedField(
                        blank=True,
                        max_length=8192,
                        validators=[routing.credential_validation.validate_api_key],
                        verbose_name="API key",
                    ),
                ),
                (
                    "base_url",
                    models.CharField(
                        blank=True,
                        help_text="Leave empty for the provider's address. It is not encrypted.",
                        max_length=2000,
                        validators=[routing.credential_validation.validate_base_url],
                        verbose_name="base URL",
                    ),
                ),
                (
                    "headers",
                    common.encryption.EncryptedField(
                        blank=True, default=dict, validators=[routing.credential_validation.validate_headers]
                    ),
                ),
                (
                    "weight",
                    models.PositiveIntegerField(
                        default=1,
                        help_text="Its share of the agents, relative to the provider's other keys. A key in the environment has 1.",
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(10000),
                        ],
                    ),
                ),
                ("enabled", models.BooleanField(default=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        blank=True,
                        help_text="The only organisation that the key serves. Leave empty for a key of the operator.",
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="provider_credentials",
                        to="tenants.tenant",
                        verbose_name="organisation",
                    ),
                ),
            ],
            options={
                "verbose_name": "provider key",
            },
        ),
    ]
