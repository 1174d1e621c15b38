"""Tests that need Django. This package sets it up, so that the runtime's tests never load it."""

import os

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()
