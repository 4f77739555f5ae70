"""Users' arrays and containers, whatever library they come from."""
