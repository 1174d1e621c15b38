from tenants.admin import audit_log, keys, secrets, staff, tenant

__all__ = ["audit_log", "keys", "secrets", "staff", "tenant"]
