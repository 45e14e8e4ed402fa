"""Private names of torch, and differences between its versions, by what can break. No other module uses either."""
