"""Prose stays unchanged and the tokens of common services are masked. Every token is generated at run time."""

import random
import re
import string

import pytest

from runtime.security.credential_formats import INFIXED_TOKENS, PREFIXED_TOKENS
from runtime.security.redaction import MASK, Redactor

ALPHABETS = {
    "alnum": string.ascii_letters + string.digits,
    "upper": string.ascii_uppercase + string.digits,
    "hex": "0123456789abcdef",
    "digit": string.digits,
    "url": string.ascii_letters + string.digits + "_-",
    "base64": string.ascii_letters + string.digits + "+/",
}
UUID = "<hex8>-<hex4>-<hex4>-<hex4>-<hex12>"
TOKEN_TEMPLATES = f"""
    gsk_<alnum52> pplx-<alnum48> r8_<alnum37> nvapi-<url64> tvly-<alnum32> tvly-dev-<alnum32> jina_<url60>
    lsv2_pt_<hex32>_<hex10> pcsk_<alnum6>_<alnum63> wandb_v1_<alnum27>_<alnum49> fc-<hex32> e2b_<hex40>
    sk-or-v1-<hex64> ABSK<base64132> bedrock-api-key-<base64200> ABIA<upper16> LTAI<alnum20> <alnum3>8Q~<alnum34>
    dop_v1_<hex64> dapi<hex32> HRKU-AA<url58> fo1_<url43> fm2_<base64120> sbp_<hex40> sb_secret_<url31> napi_<hex64>
    pscale_pw_<url43> pul-<hex40> tskey-auth-<alnum12>-<alnum32> hvs.<url95> dp.pt.<alnum43> <alnum14>.atlasv1.<alnum67>
    ops_eyJ<base64300> AGE-SECRET-KEY-1<upper58> glrt-<url20> gldt-<url20> pypi-AgEIcHlwaS5vcmc<url70> rubygems_<hex48>
    dckr_pat_<url27> AKCp<alnum69> ATATT3<url186> lin_api_<alnum40> ntn_<digit11><alnum35> pat<alnum14>.<hex64>
    PMAK-<hex24>-<hex34> sntryu_<hex64> sntrys_eyJ<base64120>=_<base6443> glsa_<alnum32>_<hex8> glc_<base6480>
    NRAK-<upper27> SG.<url22>.<url43> xkeysib-<hex64>-<alnum16> re_<alnum8>_<alnum24> <hex32>-us14 SK<hex32>
    <digit10>:AA<url33> pat-eu1-{UUID} EAAM<alnum150> shpat_<hex32> shpss_<hex32> sq0atp-<url22> sq0csp-<url43>
    api_org_<alnum34> sk_prod_<alnum24> cs_<hex40> shippo_live_<hex40>
""".split()


def generate_token(template):
    generator = random.Random(template)
    placeholder = rf"<({'|'.join(ALPHABETS)})(\d+)>"
    return re.sub(placeholder, lambda match: "".join(generator.choices(ALPHABETS[match[1]], k=int(match[2]))), template)


@pytest.mark.parametrize("template", TOKEN_TEMPLATES)
def test_the_token_of_a_common_service_is_masked(template):
    token = generate_token(template)
    for context in ["{}", "Use {} today.", '{{"result":"line\\n{}"}}', "({}), then"]:
        assert Redactor().redact_text(context.format(token)) == context.format(MASK)


@pytest.mark.parametrize(
    ("context", "template"),
    [
        ("https://discord.com/api/webhooks/{}", "<digit19>/<url68>"),
        ("https://hooks.slack.com/triggers/{}", "<upper11>/<digit13>/<hex32>"),
        ("https://api.telegram.org/bot{}/getMe", "<digit10>:AA<url33>"),
        ("https://a.blob.core.windows.net/b?sv=2024-11-04&sig={}&sp=r", "<alnum20>%2B<alnum22>%3D"),
    ],
)
def test_the_credential_in_a_url_is_masked(context, template):
    assert Redactor().redact_text(context.format(generate_token(template))) == context.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        "I forgot my password: can you reset it?",
        "Reset my password: I can't log in.",
        "Wrong password: it’s been failing since Monday",
        "Password: please choose a longer one",
        "Password: 12 characters or more",
        "Password: required\nEmail: invalid",
        "Passwords: rotate them every quarter.",
        "They rejected my password: why?",
        "I lost my passphrase: what now?",
        "Question about the API key: where do I find it?",
        "New API key: generate one under Settings.",
        "Access token: expired.",
        "Ho dimenticato la password: puoi reimpostarla?",
        "Забыл password: можете сбросить?",
        "Credentials: 10 years in retail. Credentials: PhD in physics.",
        "Our best cookie: crème brûlée with sea salt",
        "**Password:** must have a digit",
        '{"goal": "I forgot my password: can you reset it?"}',
        "xoxo-see-you-tomorrow and bearer bonds/shares",
        "https://example.com:8443?contact=sales@example.com",
        "re_evaluate_everything_before_the_launch, patternmatchingxy.txt, SKU-12345678, cs_test_fixture, 10:AAA",
        "nvapi-reference-for-the-driver-and-its-many-settings and pat-on-the-back and the fc-barcelona-shop",
    ],
)
def test_prose_is_unchanged(text):
    assert Redactor().redact_text(text) == text


@pytest.mark.parametrize(
    ("context", "secret"),
    [
        ("My password: {} please reset it", "swordfish"),
        ("Log in with password: {} and then change it", "admin"),
        ("Here is my password: {} can you check it?", "sunshine"),
        ("I forgot my password: {} was the old one", "Hunter2"),
        ("Password: {} is what I typed", "1234"),
        ("password: {}\nuser: admin", "please"),
        ("password: {} thanks", "can-you-2"),
        ("password={} you", "can"),
        ("db_password: {} quick", "the"),
        ("API key: {} works now", "xKqPzLmWvTrb"),
        ("passphrase: {}\nuser: admin", "the quick brown fox"),
        ("**Password:** {}", "hunter2"),
        ("Authorization: {}", "SSWS 00abCdEf12345678ghij"),
        ("Authorization: {}", "Key 9f8e7d6c5b4a3210ffff"),
        ("Authorization: {}", "Splunk 1234abcd-12ab-34cd-56ef-1234567890ab"),
        ("I forgot my password: {} is the old one", "swordfish"),
        ("API key: {} for prod", "ZKQWMPLXNRTBVHGD"),
        ("password: {} логин ivan", "солнышко"),
        ("**Password**: {}", "hunter2"),
        ("postgres://app:{}@db/main", "123?abc"),
    ],
)
def test_a_secret_in_a_sentence_is_masked(context, secret):
    assert Redactor().redact_text(context.format(secret)) == context.format(MASK)


def test_only_the_last_repetition_of_a_token_format_is_unbounded():
    """A failed match then reads a bounded number of characters, which keeps a scan linear in the text's length."""
    for prefix, pattern in [*PREFIXED_TOKENS.items(), *INFIXED_TOKENS.items()]:
        outline = re.sub(r"\\.|\[[^\]]*\]", "x", pattern)
        assert not re.search(r"[*+]|,\}(?!\)?$)", outline), prefix
