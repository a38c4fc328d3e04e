"""HTTP's mechanics: reading bodies, sending replies, CORS and the bound on open requests."""
