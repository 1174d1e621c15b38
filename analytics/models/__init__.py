from analytics.models.ledger import LlmCall, SpendCounter, UserSpend
from analytics.models.misses import AgentMissTotal, CacheLifetimeCosts, CacheMiss, DayMissTotal
from analytics.models.rollups import AgentTotal, CarriedTasks, DayTotal, SeenVersion, UserTotal

__all__ = [
    "AgentMissTotal",
    "AgentTotal",
    "CacheLifetimeCosts",
    "CacheMiss",
    "CarriedTasks",
    "DayMissTotal",
    "DayTotal",
    "LlmCall",
    "SeenVersion",
    "SpendCounter",
    "UserSpend",
    "UserTotal",
]
