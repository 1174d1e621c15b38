import os

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# No test may reach a provider with a developer's own key.
for name in list(os.environ):
    if name.endswith(("_API_KEY", "_BASE_URL")) and not name.startswith("KERNOVA_TEST_"):
        del os.environ[name]
