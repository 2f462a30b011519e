"""The layer search: it joins the data, the strategy, the workers and the run directory."""
