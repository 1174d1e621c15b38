"""The providers, models, rates and runtime settings of `config/models.yaml`."""

from runtime.catalogue.loading import CatalogueError, load_catalogue
from runtime.catalogue.schema import EFFORTS, Catalogue, Effort, Model, Prices, Provider, RuntimeSettings

__all__ = [
    "EFFORTS",
    "Catalogue",
    "CatalogueError",
    "Effort",
    "Model",
    "Prices",
    "Provider",
    "RuntimeSettings",
    "load_catalogue",
]
