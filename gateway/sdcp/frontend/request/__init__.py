"""The neutral request, and the validated JSON values from which dialects build it."""
