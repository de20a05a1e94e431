"""The benchmark jobs. Each measures one topic and prints its table."""
