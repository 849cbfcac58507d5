"""What the methods achieve on real data. Each script prints one table."""
