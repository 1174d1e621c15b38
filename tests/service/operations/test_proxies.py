import subprocess
import sys

import httpx2
import pytest
import yaml
from axes.models import AccessAttempt
from django.core.exceptions import ImproperlyConfigured
from django.test import Client

from kernova_site import environment
from kernova_site.operations.doctor import run_checks
from tests.service.test_site import ROOT

PUBLIC_URL = "https://kernova.example"


def get_client_address(peer, forwarded_for):
    """Return the address that a failed login is counted against."""
    form = {"username": "ops", "password": "wrong"}
    Client().post("/admin/login/", form, REMOTE_ADDR=peer, headers={"X-Forwarded-For": forwarded_for})
    return AccessAttempt.objects.get().ip_address


@pytest.fixture
def trust_proxies(db, settings, monkeypatch):
    def set_trusted_proxies(networks):
        monkeypatch.setenv("KERNOVA_TRUSTED_PROXIES", networks)
        settings.KERNOVA_TRUSTED_PROXIES = environment.read_networks("KERNOVA_TRUSTED_PROXIES")

    return set_trusted_proxies


def test_by_default_hsts_covers_only_the_host_and_an_unlisted_senders_headers_are_ignored(kernova):
    web = kernova("web", "--port", "0", KERNOVA_PUBLIC_URL=PUBLIC_URL, KERNOVA_TRUSTED_PROXIES="192.0.2.7")
    url = web.wait_until_ready().url
    for _ in range(2):
        response = httpx2.get(f"{url}/admin/login/", headers={"X-Forwarded-Proto": "http"})
        assert (response.status_code, response.headers["Strict-Transport-Security"]) == (200, "max-age=31536000")
    assert web.output.count("KERNOVA_TRUSTED_PROXIES") == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "False False ['security.W005', 'security.W021'] 127.0.0.1/32 ::1/128"),
        ({"KERNOVA_HSTS_INCLUDE_SUBDOMAINS": "true"}, "True False"),
        ({"KERNOVA_HSTS_INCLUDE_SUBDOMAINS": "true", "KERNOVA_HSTS_PRELOAD": "true"}, "True True"),
        ({"KERNOVA_HSTS_PRELOAD": "true"}, "KERNOVA_HSTS_PRELOAD requires KERNOVA_HSTS_INCLUDE_SUBDOMAINS"),
    ],
)
def test_the_hsts_options_are_opt_in(tmp_path, variables, expected):
    script = (
        "from kernova_site.settings import *; "
        "print(SECURE_HSTS_INCLUDE_SUBDOMAINS, SECURE_HSTS_PRELOAD, SILENCED_SYSTEM_CHECKS, *KERNOVA_TRUSTED_PROXIES)"
    )
    variables = variables | {"PYTHONPATH": str(ROOT), "KERNOVA_PUBLIC_URL": PUBLIC_URL}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert expected in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("peer", "forwarded_for", "proxy_count", "expected"),
    [
        ("10.1.2.3", "198.51.100.1, 203.0.113.9", 1, "203.0.113.9"),
        ("10.1.2.3", "198.51.100.1, 203.0.113.9, 10.9.9.9", 2, "203.0.113.9"),
        ("10.1.2.3", "203.0.113.9", 2, "203.0.113.9"),
        ("::ffff:10.1.2.3", "203.0.113.9:51234", 1, "203.0.113.9"),
        ("fd00::7", "[2001:db8::1]:443", 1, "2001:db8::"),
        ("fd00::7", "2001:db8::1", 1, "2001:db8::"),
        ("10.1.2.3", "unknown", 1, "10.1.2.3"),
        ("192.0.2.50", "203.0.113.9", 1, "192.0.2.50"),
        ("127.0.0.1", "203.0.113.9", 1, "127.0.0.1"),
    ],
)
def test_only_a_trusted_proxy_names_the_client(trust_proxies, settings, peer, forwarded_for, proxy_count, expected):
    trust_proxies("10.0.0.0/8, fd00::7")
    settings.KERNOVA_PROXY_COUNT = proxy_count
    assert get_client_address(peer, forwarded_for) == expected


def test_the_compose_stack_trusts_the_gateway_of_its_bridge_network(trust_proxies):
    variables = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["web"]["environment"]
    trust_proxies(variables["KERNOVA_TRUSTED_PROXIES"].partition(":-")[2].removesuffix("}"))
    assert get_client_address("172.18.0.1", "203.0.113.9") == "203.0.113.9"


@pytest.mark.parametrize("value", ["*", "proxy.example", "10.0.0.1/8", "10.0.0.0/33"])
def test_an_invalid_proxy_address_is_named(trust_proxies, value):
    with pytest.raises(ImproperlyConfigured, match="KERNOVA_TRUSTED_PROXIES"):
        trust_proxies(value)


@pytest.mark.parametrize(("networks", "status"), [("10.0.0.0/8", "ok"), ("10.0.0.7, 0.0.0.0/0", "warning")])
def test_doctor_warns_when_every_sender_is_trusted(trust_proxies, networks, status):
    trust_proxies(networks)
    assert run_checks()["proxies"][0].status == status
