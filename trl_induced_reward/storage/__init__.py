"""Files that are written whole, and the versioned formats of our records."""
