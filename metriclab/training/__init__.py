"""The Lightning module, and what watches over it while it trains."""
