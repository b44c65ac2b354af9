"""Running fused models: sessions, providers, registration and compiled libraries."""
