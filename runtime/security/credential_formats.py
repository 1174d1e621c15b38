"""The formats of common services' credentials, as regular expressions.

Group 1, where a pattern has one, is the secret part. Only a pattern's last repetition may be unbounded, so that a
failed match reads a bounded number of characters.
"""

_ALNUM = "[A-Za-z0-9]"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/=]"
# A digit or a capital within 40 characters distinguishes a random body from a hyphenated phrase.
_RANDOM = r"(?=[\w-]{0,40}?[0-9A-Z])"

# Each case-sensitive prefix, with the pattern of what follows it. Alternative prefixes are separated by `|`.
PREFIXED_TOKENS = {
    "knv_": r"\w{20,}",  # Kernova
    # Model providers and AI tools
    "sk-": r"(?!(?:[a-z]{1,12}-){1,8}[a-z]{1,12}(?![\w-]))[\w-]{20,}",  # OpenAI, Anthropic, Moonshot, OpenRouter
    "xai-": rf"{_ALNUM}{{20,}}",
    "gsk_": rf"{_ALNUM}{{40,}}",  # Groq
    "pplx-": rf"{_ALNUM}{{40,}}",  # Perplexity
    "r8_": rf"{_ALNUM}{{30,}}",  # Replicate
    "hf_|api_org_": rf"{_ALNUM}{{30,}}",  # Hugging Face
    "nvapi-|jina_": rf"{_RANDOM}[\w-]{{40,}}",  # NVIDIA, Jina
    "tvly-": rf"(?:dev-|prod-)?{_ALNUM}{{20,}}",  # Tavily
    "lsv2_pt_|lsv2_sk_|pcsk_|wandb_v1_": r"\w{40,}",  # LangSmith, Pinecone, Weights & Biases
    "fc-": rf"{_HEX}{{32}}\b",  # Firecrawl
    "e2b_": rf"{_HEX}{{40,}}",
    # Cloud platforms and databases
    "AIza": r"[\w-]{30,}",  # Google
    "ya29.": r"[\w.-]{20,}",
    "GOCSPX-": r"[\w-]{20,}",
    "AKIA|ASIA|ABIA|ACCA": r"[A-Z0-9]{16}\b",  # AWS
    "ABSK|bedrock-api-key-": rf"{_BASE64}{{100,}}",  # Amazon Bedrock
    "sig=": r"([A-Za-z0-9%+/]{43,129}(?:%3[Dd]|=))",  # An Azure shared access signature
    "LTAI": rf"{_ALNUM}{{20}}\b",  # Alibaba Cloud
    "dop_v1_|doo_v1_|dor_v1_": rf"{_HEX}{{64,}}",  # DigitalOcean
    "dapi": rf"{_HEX}{{32}}(?:-\d)?\b",  # Databricks
    "HRKU-": r"[\w-]{36,}",  # Heroku
    "fo1_": r"[\w-]{43,}",  # Fly.io
    "fm1a_|fm1r_|fm2_": rf"{_BASE64}{{100,}}",
    "sbp_": rf"(?:oauth_|v0_)?{_HEX}{{40,}}",  # Supabase
    "sb_secret_": rf"{_RANDOM}[\w-]{{30,}}",
    "napi_": r"[a-z0-9]{40,}",  # Neon
    "pscale_tkn_|pscale_oauth_|pscale_pw_": r"[\w=-]{32,}",  # PlanetScale
    "pul-": rf"{_HEX}{{40,}}",  # Pulumi
    "tskey-": rf"{_RANDOM}[\w-]{{30,}}",  # Tailscale
    # Secret stores
    "hvs.|hvb.": r"[\w-]{24,}",  # HashiCorp Vault
    "dp.pt.": rf"{_ALNUM}{{40,}}",  # Doppler
    "ops_eyJ": r"[\w+/=-]{100,}",  # 1Password
    "AGE-SECRET-KEY-1": r"[A-Z0-9]{58,}",
    # Source hosts and package registries
    "gho_|ghp_|ghs_|ghu_|ghr_|github_pat_": r"\w{20,}",  # GitHub
    "glpat-|gldt-|glrt-|glptt-|glcbt-|gloas-|glft-|glsoat-|glagent-": r"[\w-]{20,}",  # GitLab
    "npm_": rf"{_ALNUM}{{30,}}",
    "pypi-AgE": r"[\w-]{50,}",
    "rubygems_": rf"{_HEX}{{48,}}",
    "dckr_pat_": r"[\w-]{27,}",  # Docker Hub
    "AKCp": rf"{_ALNUM}{{69,}}",  # Artifactory
    # Project and monitoring tools
    "ATATT3": r"[\w=-]{100,}",  # Atlassian
    "lin_api_|lin_oauth_|ntn_": rf"{_ALNUM}{{40,}}",  # Linear, Notion
    "pat": rf"{_ALNUM}{{14}}\.{_HEX}{{64,}}",  # Airtable
    "PMAK-": rf"{_HEX}{{24}}-{_HEX}{{34,}}",  # Postman
    "sntryu_|sntrys_": r"[\w+/=]{64,}",  # Sentry
    "glsa_": r"\w{41,}",  # Grafana
    "glc_": rf"{_BASE64}{{32,}}",
    "NRAK-": rf"{_ALNUM}{{27,}}",  # New Relic
    # Messaging and marketing
    "xox": rf"[a-z]-{_RANDOM}[\w-]{{10,}}",  # Slack
    "xapp-": r"\d-[\w-]{10,}",
    "hooks.slack.com/": r"(?:services|workflows|triggers)/([\w/]{20,})",
    "discord.com/api/webhooks/|discordapp.com/api/webhooks/": r"(\d{1,20}/[\w-]{60,})",
    "SG.": r"[\w-]{22}\.[\w-]{43,}",  # SendGrid
    "xkeysib-": rf"{_HEX}{{64}}-{_ALNUM}{{16,}}",  # Brevo
    "re_": rf"{_RANDOM}{_ALNUM}{{8}}_{_ALNUM}{{20,}}",  # Resend
    "SK": rf"{_HEX}{{32}}\b",  # Twilio
    "pat-": rf"(?:na|eu|ap)\d-{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",  # HubSpot
    "EAAM|EAAC": rf"{_ALNUM}{{100,}}",  # Meta
    # Commerce
    "sk_|rk_": r"(?:live|test|prod)_\w{10,}",  # Stripe
    "whsec_": r"[\w+/=-]{16,}",
    "shpat_|shpca_|shppa_|shpss_": rf"{_HEX}{{32,}}",  # Shopify
    "cs_": rf"{_HEX}{{40}}\b",  # WooCommerce
    "sq0atp-|sq0csp-": r"[\w-]{22,}",  # Square
    "shippo_live_|shippo_test_": rf"{_HEX}{{40,}}",
}

# Formats with no prefix: a literal inside the token, with the pattern of the whole token.
INFIXED_TOKENS = {
    "Q~": r"[\w~.]{3}\dQ~[\w~.-]{31,34}",  # A Microsoft Entra client secret
    ".atlasv1.": rf"{_ALNUM}{{14}}\.atlasv1\.[\w=-]{{60,}}",  # Terraform
    ":AA": r"\d{8,10}:AA[\w-]{33,}",  # Telegram
    "-us": rf"{_HEX}{{32}}-us\d{{1,2}}\b",  # Mailchimp
}
