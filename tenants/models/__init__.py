from tenants.models.audit import ActorKind, AuditEntry
from tenants.models.keys import ApiKey, KeyScope
from tenants.models.secrets import Secret
from tenants.models.tenant import Tenant

__all__ = ["ActorKind", "ApiKey", "AuditEntry", "KeyScope", "Secret", "Tenant"]
