"""Import hooks, the ledger of originals, and gates. Knows no fix."""
