"""Tenants and their limits, which front ends enforce and routers count."""
