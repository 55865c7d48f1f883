"""HTTP requests with deadlines and size limits, and the token's guard."""
