"""Arrays of any size on any mesh."""
