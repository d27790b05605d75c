"""The methods that the papers compare with, one in each file. `docs/league.md` ranks them."""
