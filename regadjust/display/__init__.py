"""What a result shows, and its rendering. Knows no statistics."""
