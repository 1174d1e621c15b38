import pytest
from cryptography.fernet import Fernet
from django.core import serializers
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from common.encryption import verify_encryption_keys
from tenants.models import AuditEntry, Secret

URL = "/api/v1/secrets"


def test_a_secret_is_written_but_never_shown(api, other_api, admin_client):
    created = api.post(URL, {"name": "CRM_TOKEN", "value": "planted-one"})
    pk = created.json()["id"]
    responses = [created, api.patch(f"{URL}/{pk}", {"value": " planted-two\n"}), api.get(URL), api.get(f"{URL}/{pk}")]
    responses.append(admin_client.get(f"/admin/tenants/secret/{pk}/change/"))
    assert Secret.objects.get().value == " planted-two\n"
    assert all(b"CRM_TOKEN" in response.content and b"planted" not in response.content for response in responses)
    assert other_api.get(f"{URL}/{pk}").status_code == 404

    with connection.cursor() as cursor:
        cursor.execute("SELECT value FROM tenants_secret")
        assert "planted" not in cursor.fetchone()[0]
    entries = list(AuditEntry.objects.filter(object_id=pk).values())
    assert len(entries) == 2
    assert "planted" not in str(entries)


def test_a_name_is_unique_within_a_tenant(api, other_api):
    body = {"name": "TOKEN", "value": "x"}
    assert [client.post(URL, body).status_code for client in (api, other_api, api)] == [201, 201, 400]


@pytest.mark.parametrize("value", ["planted", {"Authorization": "planted", "ports": [1]}])
def test_text_and_json_survive_a_dump_still_encrypted(tenant, value):
    Secret.objects.create(tenant=tenant, name="a", value=value)
    dump = serializers.serialize("json", Secret.objects.all())
    assert "planted" not in dump
    Secret.objects.all().delete()
    for row in serializers.deserialize("json", dump):
        row.save()
    assert Secret.objects.get().value == value


def test_keys_that_cannot_read_every_value_are_refused(tenant, settings):
    [old_key], new_key = settings.KERNOVA_ENCRYPTION_KEYS, Fernet.generate_key().decode()
    Secret.objects.create(tenant=tenant, name="old", value="x")
    settings.KERNOVA_ENCRYPTION_KEYS = [new_key, old_key]
    Secret.objects.create(tenant=tenant, name="new", value="y")
    verify_encryption_keys()
    for keys, expected_message in [
        ([old_key], "tenants.Secret.value"),
        ([new_key], "tenants.Secret.value"),
        (["short"], "32 bytes"),
    ]:
        settings.KERNOVA_ENCRYPTION_KEYS = keys
        with pytest.raises(ImproperlyConfigured, match=expected_message):
            verify_encryption_keys()
