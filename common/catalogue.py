from functools import cache

from django.conf import settings

from runtime.catalogue import Catalogue, load_catalogue


@cache
def get_file_catalogue() -> Catalogue:
    """Return the catalogue that `KERNOVA_MODELS_FILE` names, without discovered models. A process reads it once."""
    return load_catalogue(settings.KERNOVA_MODELS_FILE)
