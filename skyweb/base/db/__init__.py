"""Database helpers: plain SQL, bulk writes, JSON columns, locks, wake-ups and the schema check."""
